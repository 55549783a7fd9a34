import gatework as gw


def test_the_version_is_printed(command):
    assert command("--version") == (0, f"gatework {gw.__version__}\n", "")


def test_command_summaries_are_complete(command):
    status, output, _ = command("--help")
    assert status == 0
    assert "and forecast with the best." in " ".join(output.split())
