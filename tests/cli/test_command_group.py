import click
import pytest
from click.testing import CliRunner

from nnunet_mambaformer.cli import COMMANDS, main
from nnunet_mambaformer.cli.options import device_option, multiple_devices_option


@pytest.mark.parametrize("name", COMMANDS)
def test_every_single_valued_option_is_refused_twice(name):
    for option in main.get_command(None, name).params:
        if isinstance(option, click.Option) and not option.multiple and not option.is_flag:
            result = CliRunner().invoke(main, [name, option.opts[0], "1", f"{option.opts[-1]}=2"])
            assert result.exit_code == 2
            assert f"{option.opts[-1]} 2 times" in result.output


def test_contradictory_flags_are_refused_and_list_options_may_repeat():
    assert "2 times" in CliRunner().invoke(main, ["segment", "--postprocess", "--no-postprocess"]).output
    assert "Missing" in CliRunner().invoke(main, ["segment", "-f", "0", "-f", "1", "--mirror", "--mirror"]).output


@pytest.mark.parametrize(("name", "expected"), [("predict", "mambaformer segment"), ("train", "mambaformer run")])
def test_common_command_names_point_to_the_right_command(name, expected):
    for arguments in ([name], [name, "--help"], [name, "-i", "input"]):
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == 2
        assert expected in result.output


@pytest.mark.parametrize(
    ("device", "exit_codes"),
    [("cpu", [0, 0]), ("cuda:1", [0, 0]), ("cuda:0,2", [2, 0]), ("meta", [2, 2]), ("", [2, 2]), ("cuda:-1", [2, 2])],
)
def test_device_syntax_is_validated(device, exit_codes):
    commands = [click.command()(option(lambda device: None)) for option in (device_option, multiple_devices_option)]
    assert [CliRunner().invoke(command, ["--device", device]).exit_code for command in commands] == exit_codes
