"""A plain module to one ONNX file, and the check that ONNX Runtime acts as the module does."""

import io
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from supple.data import FORBIDDEN, Obs, Random, in_float32
from supple.errors import CodeError, import_extra
from supple.nets.encoders import Encoder
from supple.nets.normalizers import Normalizer
from supple.spaces import ActionMap
from supple.spaces.masks import MASK_KEY

OPSET = 18  # the oldest that PyTorch writes; robots often run old runtimes
EXAMPLE_ROWS = 3  # PyTorch would take a batch of 0 or 1 for a constant
CHECKED_ROWS, CHECKED_STEPS = (1, 2, 33), 4
TOLERANCE = 1e-4  # of the action's range. Rounding stays far below it, and a wrong graph lands far above.

Act = Callable[[Obs, Tensor], Sequence[Tensor]]
"""(observation groups, state) to (action, next state)."""


@in_float32()
def checked_model(
    module: nn.Module, act: Act, encoder: Encoder, actions: ActionMap, has_masks: bool, metadata: Mapping[str, str]
) -> tuple[bytes, float]:
    """`module`, which is an `Act`, as ONNX; and how far its actions lie from `act`'s, as a share of their range."""
    for package in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(package, "onnx")
    random = Random(0, "export", torch.device("cpu"))
    has_masks = has_masks or (actions.masks.size > 0 and MASK_KEY in encoder.groups.layout())

    def inputs(rows: int) -> Obs:
        obs = _plausible_observations(encoder, rows, random)
        return _with_random_mask(obs, actions, random) if has_masks else obs

    model = _to_onnx(module, inputs(EXAMPLE_ROWS), torch.zeros(EXAMPLE_ROWS, encoder.carry.size), has_masks, metadata)
    exported = _in_runtime(model)
    action_range = torch.ones(actions.shape)
    if actions.continuous:
        places = actions.places if actions.is_flat else slice(None)
        action_range.view(-1)[places] = (2 * actions.half_range).clamp(min=1e-6)
    action_gap = state_gap = 0.0
    for rows in CHECKED_ROWS:
        state = torch.zeros(rows, encoder.carry.size)
        for _ in range(CHECKED_STEPS):
            obs = inputs(rows)
            got, (action, state) = exported(obs, state), act(_with_forbidden(obs) if has_masks else obs, state)
            action_gap = max(action_gap, _largest_gap(got[0], action, action_range))
            if state.numel():
                state_gap = max(state_gap, _largest_gap(got[1], state, 1 + state.abs()))
    if (gap := max(action_gap, state_gap)) > TOLERANCE:
        raise _cannot_export(f"ONNX Runtime differs from `predict` by {gap:.2g} of the range.")
    return model, action_gap


def _with_random_mask(obs: Obs, actions: ActionMap, random: Random) -> Obs:
    """Where the actor reads a group of the mask's name, that one input serves both."""
    allowed = random.uniform(len(next(iter(obs.values()))), actions.masks.size) < 0.7
    return obs | {MASK_KEY: allowed.view(obs[MASK_KEY].shape).to(obs[MASK_KEY].dtype) if MASK_KEY in obs else allowed}


def _with_forbidden(obs: Obs) -> Obs:
    return obs | {FORBIDDEN: ~obs[MASK_KEY].reshape(obs[MASK_KEY].shape[0], -1).bool()}


class _Positional(nn.Module):
    """The file's inputs and outputs, in order. A policy that carries no state has none among them."""

    def __init__(self, module: nn.Module, groups: list[str], has_state: bool, has_masks: bool) -> None:
        super().__init__()
        self.module, self.groups, self.has_state, self.has_masks = module, groups, has_state, has_masks
        self.outputs = ["action", "next_state"] if has_state else ["action"]
        state = ["state"] if has_state else []
        # MuJoCo Playground has a group named `state`.
        self.inputs = [f"obs.{name}" if name in self.outputs + state else name for name in groups] + state

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        state = inputs[-1] if self.has_state else torch.zeros(inputs[0].shape[0], 0)
        obs = dict(zip(self.groups, inputs, strict=False))
        return tuple(self.module(_with_forbidden(obs) if self.has_masks else obs, state))[: len(self.outputs)]


def _to_onnx(module: nn.Module, obs: Obs, state: Tensor, has_masks: bool, metadata: Mapping[str, str]) -> bytes:
    import onnx

    positional = _Positional(module, list(obs), state.numel() > 0, has_masks).eval()
    example, batch = [*obs.values(), state][: len(positional.inputs)], torch.export.Dim("batch")
    try:
        with _quietly():
            program: Any = torch.onnx.export(
                positional,
                (example,),
                input_names=positional.inputs,
                output_names=positional.outputs,
                dynamic_shapes=([{0: batch} for _ in example],),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise _cannot_export(f"PyTorch says: {reason:.300}") from error
    model = program.model_proto
    graph = model.graph
    if not all(port.type.tensor_type.shape.dim[0].dim_param for port in graph.input):
        raise _cannot_export("Its graph takes only one batch size.")
    # The exporter's notes hold stack traces, with this machine's paths.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
    onnx.helper.set_model_props(model, dict(metadata))
    return model.SerializeToString()


def _in_runtime(model: bytes) -> Act:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with _runtime_errors():
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def act(obs: Obs, state: Tensor) -> list[Tensor]:
        feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), (*obs.values(), state), strict=False)}
        with _runtime_errors():
            return [torch.from_numpy(array) for array in session.run(None, feed)]

    return act


def _plausible_observations(encoder: Encoder, rows: int, random: Random) -> Obs:
    """Near what the normaliser has seen. Far from it every action lies at a bound, and any graph would pass."""
    obs, normalizers = {}, dict(encoder.inputs.normalizers.items())
    for index, group in enumerate(encoder.groups):
        if group.kind == "image":
            x = random.integers(256, rows, *group.shape)
        elif group.kind == "discrete":
            choices = np.asarray(group.space.nvec if hasattr(group.space, "nvec") else group.space.n, np.int64)
            x = random.integers(2**31, rows, *group.shape) % torch.tensor(choices) + torch.tensor(
                group.space.start.astype(np.int64)
            )
        else:
            x = random.normal(rows, *group.shape)
            if isinstance(seen := normalizers.get(str(index)), Normalizer):
                x = (seen.mean + x.view(-1, len(seen.mean)) * seen.var.sqrt()).view(x.shape)
        obs[group.name] = x.to(group.dtype)
        if group.levels:
            obs[group.name] = group.levels[0] + x.float() * ((group.levels[1] - group.levels[0]) / 255)
        if group.kind == "sequence":
            obs[group.mask_name] = torch.arange(group.max_length) < random.integers(group.max_length + 1, rows, 1)
    return obs


def _largest_gap(got: Tensor, expected: Tensor, scale: Tensor | float) -> float:
    """Infinite for another shape, or a value that is not finite."""
    if got.shape != expected.shape:
        return math.inf
    return float(((got - expected).abs() / scale).nan_to_num(math.inf, math.inf).max())


def _cannot_export(reason: str) -> CodeError:
    return CodeError(
        f"The policy cannot be exported, and no file was written. {reason} A module of your own must use only tensor "
        "operations, draw no random numbers in eval mode, branch on no tensor's values, and read the batch size as "
        "`x.shape[0]`, not `len(x)`."
    )


@contextmanager
def _runtime_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise _cannot_export(f"ONNX Runtime says: {error!s:.300}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its internals, and prints graphs. Whether the file is right is for the check to say."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
