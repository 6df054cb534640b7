import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

import supple
from supple.errors import CodeError, FileError, SpaceError
from tests.support.agents import tiny
from tests.support.envs import Sampled
from tests.support.policies import KINDS, as_batch, episode, make_agent

OBS = np.array([0.3, -0.7, 0.1])


def native_policy(**settings):
    return tiny(Sampled(), compile=True, **settings).policy


def plain_pass(policy, obs, state=None, noise=None):
    with torch.no_grad():
        state = torch.zeros(1, policy.state_size) if state is None else state
        action, state = policy(policy.groups.read(obs)[0], state, noise)
    return action[0].numpy(), state


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_natively_one_observation_gives_the_plain_pass(kind, deterministic, tmp_path):
    make_agent(kind).policy.save(tmp_path / "policy.safetensors")
    policy = supple.load_policy(tmp_path, trust_code=True, compile=True)
    random, state, plain_state, got, expected = copy.deepcopy(policy.random), None, None, [], []
    for (obs,) in episode(kind, 1, 12):
        action, state = policy.predict(obs, state, deterministic=deterministic)
        noise = None if deterministic else random.normal(1, policy.actions.size)
        plain_action, plain_state = plain_pass(policy, obs, plain_state, noise)
        got.append(action)
        expected.append(plain_action)
        assert state is None or torch.allclose(state.values, plain_state, atol=1e-5)
    assert policy._forward.programs
    np.testing.assert_allclose(got, expected, atol=1e-5)  # at the end, so that an action that is written over shows


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_policy_acts_alike_alone_and_in_a_batch(kind, tmp_path):
    policy = make_agent(kind).policy
    policy.save(tmp_path / "policy.safetensors")
    loaded = supple.load_policy(tmp_path / "policy.safetensors", trust_code=True)
    state, states = None, [None] * 3
    for step, rows in enumerate(episode(kind, 3, 6)):
        starts = [False, step == 3, False]
        batch, state = policy.predict(as_batch(KINDS[kind][0], rows), state, np.array(starts))
        alone, states = zip(*map(loaded.predict, rows, states, starts), strict=True)
        np.testing.assert_allclose(alone, batch, atol=1e-4)
        assert all(KINDS[kind][1].contains(action) for action in alone)


def test_predict_follows_the_weights_and_the_normaliser_as_they_learn():
    agent = tiny(Sampled(), normalize_observations=True, compile=True)
    before, _ = (agent.predict(OBS)[0] for _ in range(2))
    after = agent.learn(40).predict(OBS)[0]
    assert not np.allclose(before, after)
    np.testing.assert_allclose(after, plain_pass(agent.policy, OBS)[0], atol=1e-6)


def move_weights(policy):
    vector = nn.utils.parameters_to_vector(policy.parameters())
    nn.utils.vector_to_parameters(vector + 0.1, policy.parameters())


def assign_weights(policy):
    policy.load_state_dict({name: 2 * tensor for name, tensor in policy.state_dict().items()}, assign=True)


def replace_head(policy):
    policy.actor.head = nn.Linear(16, 4)


def add_hook(policy):
    policy.actor.body.register_forward_hook(lambda _, __, features: features * float(features.sum()))


@pytest.mark.parametrize("change", [move_weights, assign_weights, replace_head, add_hook])
def test_predict_follows_surgery(change):
    policy = native_policy()
    before, _ = (policy.predict(OBS)[0] for _ in range(2))
    change(policy)
    with pytest.warns(supple.SuppleWarning, match="has a hook") if change is add_hook else nullcontext():
        for obs in (-OBS, OBS, -OBS):
            np.testing.assert_allclose(policy.predict(obs)[0], plain_pass(policy, obs)[0], atol=1e-6)
    assert not np.allclose(before, policy.predict(OBS)[0])


def test_a_copy_has_weights_of_its_own():
    agent = tiny(Sampled(), compile=True)
    before, _ = (agent.predict(OBS)[0] for _ in range(2))
    frozen = copy.deepcopy(agent.policy)
    agent.learn(40)
    np.testing.assert_array_equal(frozen.predict(OBS)[0], before)


def test_threads_may_share_a_policy():
    policy, observations = native_policy(), np.random.default_rng(0).normal(size=(400, 3))
    with ThreadPoolExecutor(4) as pool:
        actions = [action for action, _ in pool.map(policy.predict, observations)]
    np.testing.assert_allclose(actions, policy.predict(observations)[0], atol=1e-6)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("compile", [False, True])
def test_the_first_calls_leave_no_trace_of_their_mode(mode, compile):
    policy = tiny(Sampled(), compile=compile).policy
    expected = plain_pass(policy, OBS)[0]
    with mode():
        for _ in range(3):
            np.testing.assert_allclose(policy.predict(OBS)[0], expected, atol=1e-6)
    action = policy.predict(torch.tensor(-OBS, requires_grad=True))[0]
    assert not action.requires_grad
    np.testing.assert_allclose(action, plain_pass(policy, -OBS)[0], atol=1e-6)


class Folding(nn.Linear):
    def __init__(self, in_features):
        super().__init__(in_features, 4)

    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_a_users_module_may_branch_and_is_imported_only_with_trust(tmp_path):
    policy = tiny(Sampled(), actor={"network": Folding}).policy
    np.testing.assert_array_equal(policy.predict(OBS)[0], policy.predict(-OBS)[0])
    policy.save(tmp_path / "policy.safetensors")
    with pytest.raises(CodeError, match="trust_code"):
        supple.load_policy(tmp_path)
    again = supple.load_policy(tmp_path, actor={"network": Folding}, compile="auto")
    with pytest.warns(supple.SuppleWarning, match="`predict` runs in plain PyTorch.*`if`"):
        np.testing.assert_array_equal(again.predict(OBS)[0], policy.predict(OBS)[0])


def test_what_does_not_fit_is_refused(tmp_path):
    policy, other = (tiny(Sampled(), history=history).policy for history in (2, 3))
    state = policy.predict(OBS)[1]
    with pytest.raises(SpaceError, match=r"shape \(2,\)"):
        policy.predict(OBS[:2])
    with pytest.raises(SpaceError, match="another policy"):
        other.predict(OBS, state)
    with pytest.raises(SpaceError, match="for 1 environments"):
        policy.predict([OBS, OBS], state)
    with pytest.raises(FileError, match="no policy"):
        supple.load_policy(tmp_path)
