"""How the page looks. It names no font or file that would come from the network."""

# The first eight are told apart by the colour-blind too.
RUN_COLORS = (
    *(
        "#2563eb",
        "#e8710a",
        "#0d9488",
        "#c026d3",
        "#ca8a04",
        "#dc2626",
        "#0ea5e9",
        "#4d7c0f",
    ),
    *("#1e293b", "#f472b6", "#22c55e", "#7c2d12", "#a78bfa", "#5b21b6", "#94a3b8", "#9d174d"),
    *("#2dd4bf", "#b5c400", "#155e75", "#d4a37f"),
)
FONT = "system-ui, sans-serif"
MUTED, RULE = "#64748b", "#e8ecf2"

TEMPLATE = f"""
{{% block postamble %}}
<meta name="viewport" content="width=device-width, initial-scale=1">
<script>
  // A finger on a chart must still scroll the page. Bokeh forbids that, in a shadow root that no style sheet reaches.
  Bokeh.require("styles/canvas.css").default += ".bk-events {{ touch-action: pan-y pinch-zoom !important; }}"
</script>
<style>
  html, body {{ height: auto; background: #f4f6fa; }}
  body {{
    box-sizing: border-box; max-width: 1680px; margin: 0 auto; padding: 20px 28px 28px; color: #0f172a;
    --bokeh-base-font: {FONT}; --muted: {MUTED}; --rule: {RULE}; --foreign: #475569; --faint: #c3ccd9;
  }}
  @media (max-width: 700px) {{ body {{ padding: 12px 10px; }} }}
  #offline {{ position: fixed; inset: auto 0 0; z-index: 200; padding: 10px; background: #fef3c7; font: 13px {FONT}; }}
</style>
{{% endblock %}}
{{% block contents %}}
<div id="offline" role="alert" hidden>The server is gone. This page will reload when it is back.</div>
{{{{ super() }}}}
{{% endblock %}}
"""

PANEL = {"background": "white", "border": f"1px solid {RULE}", "border-radius": "10px", "padding": "12px 12px 6px"}
GRID = {"display": "grid", "grid-template-columns": "repeat(auto-fill, minmax(min(300px, 100%), 1fr))", "gap": "12px"}

CONTROLS = f"""
:host {{ font: 12px {FONT}; color: var(--muted); }}
.bk-input, .bk-btn {{ height: 30px; min-height: 0; border-color: var(--faint); border-radius: 8px; }}
"""

LEGEND = f"""
:host {{ font: 13px {FONT}; }}
.bk-input-group.bk-inline {{ flex-wrap: wrap; gap: 6px; white-space: normal; }}
.bk-input-group.bk-inline > label:nth-child(n) {{
  display: flex; align-items: center; margin: 0; padding: 4px 10px 4px 8px; cursor: pointer; overflow-wrap: anywhere;
  border: 1px solid var(--rule); border-radius: 8px; background: white;
}}
input {{ flex: none; margin: 0; }}
input[type="checkbox"] + span {{ top: 0; margin-left: 6px; }}
label:has(input:not(:checked)) {{ color: var(--muted); }}
"""

SHEET = f"""
.bk-clearfix {{ display: block !important; }}
.bk-clearfix, .readout {{ font: 13px {FONT}; font-variant-numeric: tabular-nums; }}
h1 {{ margin: 0; font-size: 20px; }}
h2 {{ margin: 10px 0 0; font-size: 15px; }}
h3 {{ margin: 0 4px; font-size: 13px; overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }}
h1 small, h2 small, h3 small {{ margin-left: 8px; font-size: 12px; }}
small, .label, .note, .aside, th {{ color: var(--muted); font-size: 12px; font-weight: 400; }}
.cards {{ display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 12px; }}
.cards.many {{ grid-template-columns: repeat(auto-fill, minmax(min(300px, 100%), 1fr)); }}
.waiting {{ overflow-wrap: anywhere; }}
.many .card {{ padding: 10px 12px; }}
.many .figures {{ gap: 8px; margin-top: 6px; }}
.many .figure, .many .name {{ font-size: 14px; }}
.many .figure small, .many p {{ margin-top: 6px; font-size: 11px; }}
.cards.wide {{ grid-template-columns: repeat(auto-fit, minmax(min(600px, 100%), 1fr)); margin-top: 12px; }}
.card {{ padding: 14px 16px; border: 1px solid var(--rule); border-radius: 10px; background: white; }}
.head {{ display: flex; align-items: center; }}
.dot {{ display: inline-block; flex: none; width: 10px; height: 10px; margin-right: 8px; border-radius: 50%; }}
.name {{ font-size: 15px; font-weight: 600; overflow-wrap: anywhere; }}
.aside {{ margin-left: auto; padding-left: 12px; text-align: right; }}
.state {{
  flex: none; margin-left: 10px; padding: 2px 9px; border-radius: 10px; background: var(--rule); font-size: 11px;
}}
.running {{ background: #dcfce7; color: #166534; }}
.finished {{ background: #dbeafe; color: #1e40af; }}
.stalled, .unreadable {{ background: #fef3c7; color: #92400e; }}
.interrupted {{ background: #ede9fe; color: #5b21b6; }}
.failed {{ background: #fee2e2; color: #991b1b; }}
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
.readout {{
  position: absolute; inset: calc(100% - 4px) -1px auto; z-index: 100; padding: 8px 12px; pointer-events: none;
  border: 1px solid var(--faint); border-radius: 8px; background: white; box-shadow: 0 6px 16px #0f172a26;
}}
.readout .head {{ margin-top: 2px; }}
.readout .name {{ font-size: 12px; font-weight: 400; }}
.value {{ margin-left: auto; padding-left: 10px; font-size: 12px; font-weight: 600; white-space: nowrap; }}
@media (max-width: 700px) {{
  h2 small {{ display: block; margin: 2px 0 0; }}
  .card {{ padding: 12px; }}
  .wide .head {{ flex-wrap: wrap; }}
  .wide .name {{ flex: 1; }}
  .wide .aside {{ width: 100%; padding-left: 18px; text-align: left; }}
  .figures {{ gap: 8px; }}
  .figure, .gauges .figure {{ font-size: 15px; }}
  .figure small, table, th {{ font-size: 11px; }}
  th, td {{ padding-left: 8px; }}
  th {{ white-space: normal; }}
  tr > :nth-child(2), tr > :nth-child(5) {{ display: none; }}  /* the calls and the bar */
  .op {{ width: 100%; }}
}}
"""
