import pytest

import woqgemm
from woqgemm.cli import info
from woqgemm.cli.main import main


def test_info_names_the_version_and_the_isa(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert woqgemm.__version__ in output
    assert "avx2" in output or "portable" in output


@pytest.mark.parametrize("argv", [[], ["frobnicate"], ["info", "--colour"]])
def test_bad_usage_is_one_line_and_status_2(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert capsys.readouterr().err.count("\n") == 1


def test_a_users_error_is_one_line_and_status_2(monkeypatch, capsys):
    def refuse(args):
        raise ValueError("format is 'int3';\n  it must be int8")

    monkeypatch.setattr(info, "run", refuse)
    assert main(["info"]) == 2
    assert capsys.readouterr().err == "woqgemm: error: format is 'int3'; it must be int8\n"
