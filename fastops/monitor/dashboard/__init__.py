"""The page that `fastops dashboard` serves. Only this package imports Bokeh."""
