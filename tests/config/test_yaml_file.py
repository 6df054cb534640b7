"""Settings files as people write them."""

import math

import pytest

import supple
from supple.config import Config, yaml_file
from supple.config.tree import to_stored
from supple.config.yaml_file import dump_settings, read_settings
from supple.errors import FileError, SettingError
from tests.support.agents import same_weights, tiny

CLEAN = "label: café\nsteps: 1000000\nnormalize_observations: true\nactor:\n  lr: 0.0003\n  hidden: [64, 64]\n"
MEANT = Config(label="café", steps=1_000_000, normalize_observations=True, actor={"lr": 3e-4, "hidden": (64, 64)})


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "settings.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Config(**read_settings(path))

    return read


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *[("0.0003", rate) for rate in ("3e-4", "3E-4", "3.0e-04", ".0003", "'3e-4'")],
        *[("1000000", steps) for steps in ("1e6", "1E+6", "1.0e6", "1_000_000", "+1000000", "'1000000'", "1000000.0")],
        *[("true", flag) for flag in ("True", "TRUE", "yes", "Yes", "on", "1")],
        ("normalize_observations", "normalize-observations"),
        ("actor:\n  lr: 0.0003\n  hidden", "actor.lr: 0.0003\nactor.hidden"),
        ("[64, 64]", "\n    - 64\n    - 64"),
        ("label", "---\ncritic:\n  # count: 4\nenv_kwargs:\nlabel"),
    ],
)
def test_the_usual_spellings_are_read_as_meant(read, old, new):
    assert read(CLEAN.replace(old, new)).model_dump() == MEANT.model_dump()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_saved_on_windows_is_read_as_meant(read, encoding, newline):
    assert read(CLEAN.replace("\n", newline).encode(encoding)) == MEANT


@pytest.mark.parametrize("label", ["1.10", "007", "2024-01-31", "1e3", "no", "true"])
def test_a_label_stays_as_it_was_typed(read, label):
    assert read(f"label: {label}").label == label


def test_a_merged_section_may_be_overridden(read):
    config = read("actor: &net {lr: 1e-3, hidden: [8]}\ncritic:\n  <<: *net\n  lr: 2e-3\n")
    assert (config.actor.lr, config.critic.lr, config.critic.hidden) == (1e-3, 2e-3, (8,))


def test_keywords_keep_their_names_and_quoted_text(read):
    config = read("env_kwargs: {max-speed: 1e-3, 'on': true, mode: 'off', top: .inf}")
    assert config.env_kwargs == {"max-speed": 1e-3, "on": True, "mode": "off", "top": math.inf}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch_sise: 64", "line 2: Unknown setting 'batch_sise'. Did you mean 'batch_size'"),
        ("critic:\n  cuont: 4", "line 3: Unknown setting 'critic.cuont'. Did you mean 'critic.count'"),
        ("seed: 2", "line 2: `seed` is repeated; line 1"),
        ("batch_size: 1\nbatch-size: 2", "line 3: `batch_size` is repeated; line 2"),
        ("critic.count: 1\ncritic:\n  count: 2", "line 4: `critic.count` is repeated; line 2"),
        ("critic: {count: 1}\ncritic: {lr: 1}", "line 3: `critic` is repeated; line 2"),
        ("env_kwargs:\n  g: 1\n  g: 2", 'line 4 .* duplicate key "g"'),
    ],
)
def test_a_misspelt_or_repeated_key_is_refused_by_name_and_line(read, text, message):
    with pytest.raises(SettingError, match=message):
        read(f"seed: 1\n{text}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gamma: 0,99", "line 2: `gamma` got '0,99'"),
        ("gamma: 99%", "line 2: `gamma` got '99%'"),
        ("steps: 1,000,000", "line 2: `steps` got '1,000,000'"),
        ("steps: 100.000", "line 2: .* may mean 100 or 100000"),
        ("steps: 1.5", "line 2: `steps` got 1.5"),
        ("steps: true", "line 2: `steps` got True"),
        ("batch_size: 010", "line 2: 010 may be octal"),
        ("actor:\n  hidden: [1,024]", "line 3: 024 may be"),
        ("actor:\n  lr: -1", "line 3: `actor.lr` got -1"),
        ("critic: 4", "line 2: `critic` got 4"),
        ("env_kwargs:\n  slippery: no", "line 3: .* 'no' as text"),
        ("env_kwargs:\n  render_mode: None", "line 3: .* 'None' as text"),
        ("env_kwargs:\n  g: 9,81", "line 3: .* '9,81' as text"),
        ("env_kwargs:\n  day: 2024-13-01", "line 3: .* month"),
        ("actor:\n\tlr: 1", "line 3 .* not tabs"),
        ("gamma:\N{NO-BREAK SPACE}1\ntau: 1", "no-break spaces"),
        ("```", "line 2 .* Markdown"),
        ("env: !!python/object/apply:os.getcwd []", "line 2 .* tag"),
        ("---\nseed: 2", "line 2 .* single document"),
    ],
)
def test_an_ambiguous_or_wrong_value_gets_its_line_and_cause(read, text, message):
    with pytest.raises(SettingError, match=message):
        read(f"seed: 1\n{text}")


def test_another_encoding_is_named_as_the_cause(read):
    with pytest.raises(SettingError, match="UTF-8"):
        read(CLEAN.encode("cp1252"))


def aliases(first, template, count):
    lines = [f"  a{i}: &a{i} {template.replace('X', f'*a{i - 1}')}" for i in range(1, count)]
    return "\n".join(["env_kwargs:", f"  a0: &a0 {first}", *lines])


@pytest.mark.parametrize(
    "text",
    [
        "#" * (yaml_file.MAX_BYTES + 1),
        "env_kwargs: {a: " + "[" * 40 + "]" * 40 + "}",
        "env_kwargs:\n" + "- " * 5000,
        "env_kwargs: &self {a: *self}",
        "critic" + ".a" * 400 + ": 1",
        aliases("1", "[X, X, X, X, X, X, X, X]", 20),
        aliases("1", "[[[X]]]", 20),
        aliases("x" * 100_000, "[X, X, X, X, X, X, X, X, X, X]", 4),
    ],
    ids=["size", "depth", "great depth", "cycle", "dots", "laughs", "depth by alias", "long text by alias"],
)
def test_a_file_past_the_limits_is_refused(read, text):
    with pytest.raises(SettingError, match=r"the limit|may nest 32"):
        read(text)


def test_a_newer_format_is_refused_before_its_unknown_settings(read):
    with pytest.raises(FileError, match=r"format 2.*Upgrade"):
        read("format: 2\nwarp: 9")


def test_what_is_written_reads_back_the_same(read):
    texts = ["no", "Off", "None", "010", "089", "1,5", "1e3", "a: b", "inf", "", "é\n"]
    config = Config(label="1.10", env_kwargs={"texts": texts, "range": [0.7, math.inf]}, actor={"lr": 1e-7})
    again = read(dump_settings(config, {"device": "cpu"}))
    assert to_stored(again) == to_stored(config)
    assert again.env_kwargs == config.env_kwargs


def test_the_config_of_a_run_repeats_it(tmp_path):
    with tiny("Pendulum-v1", "sprint", run_dir=tmp_path, steps=80, seed=5) as first:
        first.learn()
    assert same_weights(supple.Agent(None, tmp_path / "config.yaml").learn(), first)
