import os
import subprocess
import sys

from typer.testing import CliRunner

from gatework.cli.main import build_app

CONTENT = (
    'Report\n\nDate,매출,n\n2020-01-04,"1,400.5",1\n2020-01-02,"1,200",2\n2020-01-01,900,4\nTotal,3500.5,7\n'
)


def run_inspect(*arguments, program="from gatework.cli.main import main; main()"):
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    return subprocess.run(
        [sys.executable, "-c", program, "inspect", "-", *arguments],
        input=CONTENT,
        capture_output=True,
        encoding="utf-8",
        env=os.environ | ascii_locale,
    )


def test_output_describes_columns_and_series():
    result = CliRunner().invoke(build_app(), ["inspect", "-", "--target", "매출"], input=CONTENT.encode())
    for fact in (
        "time   'Date'",
        "unused 'n'",
        "Step     1 day",
        "2020-01-01 to 2020-01-04",
        "3 present, 1 missing",
        "1 step, 2020-01-03",
        "title line ('Report')",
        "footer on line 7",
        "thousands separators",
        "newest first",
    ):
        assert fact in result.stdout


def test_csv_is_the_only_output_and_loads_no_heavy_library():
    program = (
        "import atexit, sys; from gatework.cli.main import main;"
        "atexit.register(lambda: print({'torch', 'numba'} & set(sys.modules), file=sys.stderr)); main()"
    )
    result = run_inspect("--target", "2", "--csv", program=program)
    assert result.stdout.splitlines() == [
        "series,time,value",
        "매출,2020-01-01,900.0",
        "매출,2020-01-02,1200.0",
        "매출,2020-01-03,",
        "매출,2020-01-04,1400.5",
    ]
    assert result.stderr.endswith("set()\n")


def test_bad_input_exits_2_without_a_traceback():
    result = run_inspect()
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("Error: standard input has several columns of numbers")
