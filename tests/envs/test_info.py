import numpy as np
import pytest
from numpy.testing import assert_array_equal

from supple.envs.info import StackedInfo, find_success, look_up
from supple.errors import SettingError
from tests.support.agents import tiny
from tests.support.envs import Counter


def test_dicts_are_stacked_by_key_with_nan_for_what_is_missing():
    info = StackedInfo([{"cost": 1, "terms": {"alive": 2.0}, "name": "a"}, {"cost": 3}])
    assert list(info) == ["cost", "terms", "name"]
    assert len(info) == 3
    assert_array_equal(info["cost"], [1, 3])
    assert_array_equal(look_up(info, "terms.alive"), [2, np.nan])
    assert info["name"].tolist() == ["a", None]
    assert "other" not in info


@pytest.mark.parametrize("key", ["other", "cost.inner", "terms.other", ""])
def test_a_missing_key_is_none(key):
    assert look_up({"cost": np.ones(2), "terms": {"alive": np.ones(2)}}, key) is None


def test_a_key_may_hold_a_dot():
    assert look_up({"TimeLimit.truncated": True}, "TimeLimit.truncated") is True


def test_gymnasiums_masks_apply_and_the_ended_episode_wins():
    info = {
        "cost": np.array([1, 2, 0]),
        "_cost": np.array([True, True, False]),
        "final_info": {"cost": np.array([7, 0, 0]), "_cost": np.array([True, False, False])},
    }
    assert_array_equal(look_up(info, "cost"), [7, 2, np.nan])


def test_success_has_two_names():
    assert [find_success(info) for info in ({"success": 1}, {"success": 1, "is_success": 0}, {})] == [1, 0, None]


def test_an_environment_may_reuse_its_dict():
    class Reusing(Counter):
        def __init__(self):
            super().__init__()
            self.info = {}

        def reset(self, **keywords):
            self.info.clear()
            return super().reset(**keywords)[0], self.info

        def step(self, action):
            *values, info = super().step(action)
            self.info.update(info, is_success=values[2])
            return *values, self.info

    metrics = tiny(Reusing, num_envs=2, log_info=["t"]).learn(12).metrics
    assert (metrics["info/t"], metrics["rollout/success_rate"]) == ([2], [0.5])


def test_text_cannot_be_logged():
    class Talking(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"phase": "walk"}

    with pytest.raises(SettingError, match="'phase'"):
        tiny(Talking, log_info=["phase"]).learn(3)
