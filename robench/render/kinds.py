"""How each format that is rendered here begins, in this release and in earlier ones, so that a rerun can replace it."""

from robench.outputs import RESULTS_PATTERNS, Kind, matching

_CSV_HEADERS = (
    r"(rank,)?model,dataset,norm,eps,(attack,(steps,)?)?samples,",
    r"model,corruption,severity,",
    r"model,dataset,samples,corruptions,",
    r"file,attacked,verdict,score,",
    r"format,name,description,architecture,",
    r"model,last_model,architecture,",
    r"table,dataset,model,against,",
    r"size,device,models,models_left,",
)
_SUBMISSION = r'\{\n  "link": null,\n  "name": .*,\n  "authors": null,'
"""Once its authors have filled it in, it is their work."""
_TEXT = (
    r".+\n.+\n-+(  -+)+\n",
    r"(# .+\n\n)?\*\*.+\*\*\n\n\|.+\|\n\|[-:|]+\|\n",
    r"# .+\n\n\*\*.+ from the paper's size\*\*\n",
    r"\\begin\{table\}\n\\centering\n\\caption\{.*\}\n\\begin\{tabular\}",
    r"% Needs \\usepackage\{booktabs\}\n\\begin\{table\}\[htbp\]\n",
    r'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="robench">',
    r'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<title>.*</title>\n<style>body\{font-family:system-ui',
    r"## .*: (passed|failed|inconclusive|no gates|did not finish)\n",
)

REPORT = Kind("a report of robench's", matching(*RESULTS_PATTERNS, *_CSV_HEADERS, _SUBMISSION, *_TEXT))
"""In any format, since `--format` may change while `--output` stays."""
SUMMARY = Kind("a summary or tables of robench's", matching(*_TEXT))
JUNIT = Kind("a JUnit report", matching(r"(<\?xml[^>]*>)?\s*<testsuites?\b"))

CREATOR = "robench, with Matplotlib"
_PICTURE = r"(?s)(.PNG|%PDF|<\?xml).*"
PLOT = Kind("a plot", matching(_PICTURE + "Matplotlib"))
"""Release 0.1 did not sign its plots."""
is_signed_plot = matching(_PICTURE + CREATOR)
