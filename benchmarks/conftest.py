import report


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["packages"] = report.package_versions()


def pytest_terminal_summary(terminalreporter, config):
    measured = [each for each in config._benchmarksession.benchmarks if each and each.group]
    entries = [each.as_dict(include_data=False) for each in measured]
    terminalreporter.write_line(report.figures(report.workloads(entries)))
