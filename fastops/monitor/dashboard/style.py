"""How the page looks. It names no font or file that would come from the network."""

# Told apart by the colour-blind too.
RUN_COLORS = ("#2563eb", "#e8710a", "#0d9488", "#c026d3", "#ca8a04", "#dc2626", "#0ea5e9", "#4d7c0f")
FONT = "system-ui, sans-serif"
MUTED, RULE = "#64748b", "#e8ecf2"

TEMPLATE = f"""
{{% block postamble %}}
<style>
  html, body {{ height: auto; background: #f4f6fa; }}
  body {{
    box-sizing: border-box; max-width: 1680px; margin: 0 auto; padding: 20px 28px 28px; color: #0f172a;
    --bokeh-base-font: {FONT}; --muted: {MUTED}; --rule: {RULE}; --foreign: #475569; --faint: #c3ccd9;
  }}
</style>
{{% endblock %}}
"""

PANEL = {"background": "white", "border": f"1px solid {RULE}", "border-radius": "10px", "padding": "12px 12px 6px"}

SHEET = f"""
.bk-clearfix {{ display: block !important; font: 13px {FONT}; font-variant-numeric: tabular-nums; }}
h1 {{ margin: 0; font-size: 20px; }}
h2 {{ margin: 10px 0 0; font-size: 15px; }}
h3 {{ margin: 0 4px; font-size: 13px; overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }}
h1 small, h2 small, h3 small {{ margin-left: 8px; font-size: 12px; }}
small, .label, .note, .aside, th {{ color: var(--muted); font-size: 12px; font-weight: 400; }}
.cards {{ display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 12px; }}
.cards.wide {{ grid-template-columns: repeat(auto-fit, minmax(min(600px, 100%), 1fr)); }}
.card {{ padding: 14px 16px; border: 1px solid var(--rule); border-radius: 10px; background: white; }}
.head {{ display: flex; align-items: center; }}
.dot {{ display: inline-block; flex: none; width: 10px; height: 10px; margin-right: 8px; border-radius: 50%; }}
.name {{ font-size: 15px; font-weight: 600; overflow-wrap: anywhere; }}
.aside {{ margin-left: auto; padding-left: 12px; text-align: right; }}
.state {{ margin-left: 10px; padding: 2px 9px; border-radius: 10px; background: var(--rule); font-size: 11px; }}
.live {{ background: #dcfce7; color: #166534; }}
.silent, .unreadable {{ background: #fef3c7; color: #92400e; }}
.figures {{ display: grid; grid-template-columns: repeat(4, 1fr); gap: 16px; margin-top: 12px; }}
.figure {{ font-size: 22px; font-weight: 600; white-space: nowrap; }}
.gauges {{ padding-top: 12px; border-top: 1px solid var(--rule); }}
.gauges .figure {{ margin-bottom: 4px; font-size: 16px; }}
.bar, .bar div {{ height: 6px; border-radius: 3px; }}
.gauges .bar {{ background: var(--rule); }}
p {{ margin: 12px 0 0; }}
.warning {{ color: #b91c1c; overflow-wrap: anywhere; }}
table {{ width: 100%; margin-top: 8px; border-collapse: collapse; }}
th, td {{ padding: 3px 0 3px 12px; text-align: right; white-space: nowrap; }}
td {{ border-top: 1px solid var(--rule); }}
th:first-child, .op {{ padding-left: 0; text-align: left; }}
.op {{ width: 36%; max-width: 0; overflow: hidden; text-overflow: ellipsis; }}
.share {{ width: 18%; }}
"""
