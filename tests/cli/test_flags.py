"""A flag is read as the same line of a settings file is."""

import pytest

from supple.cli import main
from supple.cli.flags import parse_with_settings
from supple.cli.train import Options
from supple.config import Config
from supple.config.yaml_file import read_settings
from supple.errors import SettingError

NAMES = ["steps", "gamma", "actor.hidden", "normalize_observations", "env_kwargs.x", "critic.network_kwargs.y"]
VALUES = ["100", "1e3", "1_000", "100.000", "1.000", "0.5", "0,5", "1,024", "010", "no", "true", "None", "inf", ".inf"]
VALUES += ["[64, 64]", "[1.000]", "[1,024]", "{a: no}", "'no'", "text", "2024-13-01", "null", "-1", "[", "1,000,000"]


def flags(*words):
    return parse_with_settings(Options, "train", list(words))[1]


def outcome(read, *arguments):
    try:
        return Config(**read(*arguments))
    except SettingError:
        return "refused"


@pytest.mark.parametrize("name", NAMES)
def test_a_flag_and_a_file_agree(tmp_path, name):
    for value in VALUES:
        (tmp_path / "f.yaml").write_text(f"{name}: {value}")
        assert outcome(flags, f"--{name}={value}") == outcome(read_settings, tmp_path / "f.yaml"), value


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--steps 100.000", "--steps: .* may mean 100 or 100000"),
        ("--actor.hidden 1,024", "--actor.hidden: 1,024 may be one number or two"),
        ("--actor.hidden 1,536", "one number or two"),
        ("--actor.hidden 512,1,024", "024 may be"),
        ("--actor.hidden 256 1.000", "may mean 1 or 1000"),
        ("--env-kwargs.is_slippery no", "would get 'no' as text"),
        ("--env-kwargs.g 9,81", "would get '9,81' as text"),
        ("--env-kwargs.colour #ff0000", "would start a comment"),
    ],
)
def test_an_ambiguous_flag_is_refused(capsys, words, message):
    with pytest.raises(SettingError, match=message):
        flags(*words.split())
    assert main(["train", "Pendulum-v1", *words.split()]) == 2


def test_text_stays_text():
    given = flags("--log-info", "1.10", "no", "--env-kwargs.a", "'#f00'", "--env-kwargs.b", "c#", "--label", "a: #1")
    assert given == {"log_info": ["1.10", "no"], "env_kwargs": {"a": "#f00", "b": "c#"}, "label": "a: #1"}
