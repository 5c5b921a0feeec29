"""A pytest plugin that ends a stage of `make test-gpu` with one table."""


def pytest_terminal_summary(terminalreporter):
    reports = [
        each for kind in ("passed", "failed", "error", "skipped") for each in terminalreporter.stats.get(kind, [])
    ]
    rows = {}
    for report in sorted(reports, key=lambda report: report.nodeid):
        figure = dict(getattr(report, "user_properties", ())).get("figure", "")
        name = report.nodeid.rpartition("::")[2].removeprefix("test_").replace("_", " ")
        rows.setdefault(name if figure else name.partition("[")[0], (figure, []))[1].append(report.outcome)
    terminalreporter.section("results")
    width = max(map(len, rows), default=0)
    for name, (figure, outcomes) in rows.items():
        counts = ", ".join(f"{outcomes.count(each)} {each}" for each in sorted(set(outcomes)))
        terminalreporter.line(f"{name:{width}}  {counts:10}  {figure}".rstrip())
