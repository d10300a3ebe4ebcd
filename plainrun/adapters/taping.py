"""Taping a function's tensor operations, and having inductor build the tape."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from operator import getitem
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from plainrun.adapters.watching import SCALAR

OPTIONS = {
    "compile_threads": 1,
    "fallback_random": True,  # draw the numbers that the function itself would
    "pattern_matcher": False,  # which would put each bias back into its product
    "size_asserts": False,  # a graph is chosen by its arguments' sizes
    "cpp.use_decompose_tanh": True,  # by way of exp, which is far quicker
}
Kernel = Callable[[list[Tensor]], Any]
aten = torch.ops.aten


class Frozen(Exception):
    """The function does something that a graph would not repeat."""


def adam(decoupled: bool, *lists: list[Tensor], lr: Tensor, beta1: float, beta2: float, **given: Any) -> None:
    """The fused kernel, written out so that the compiler can merge it with its neighbours."""
    from torch._inductor.inductor_prims import force_stride_order

    weights, grads, means, squares, peaks, steps = lists
    count, decay = torch.stack(steps).double(), given["weight_decay"]
    corrections = torch.stack([lr / (1 - beta1**count), (1 - beta2**count).rsqrt()]).float()
    rates, scales = force_stride_order(corrections, corrections.stride())  # or each number redoes them
    for i, (weight, grad, mean, square) in enumerate(zip(weights, grads, means, squares, strict=True)):
        grad = -grad if given["maximize"] else grad
        if decay and decoupled:
            weight.mul_(1 - lr * decay)
        elif decay:
            grad = grad + decay * weight
        mean.add_((1 - beta1) * (grad - mean))
        square.add_((1 - beta2) * (grad * grad - square))
        if given["amsgrad"]:
            square = peaks[i].clamp_(min=square)
        weight.sub_(rates[i] * mean / (square.sqrt() * scales[i] + given["eps"]))


class WrittenOut(TorchFunctionMode):
    """Rewrites the functions that inductor cannot merge, or that would read a tensor such as the rate."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (Tensor.numpy, Tensor.__array__, Tensor.tolist):
            raise Frozen("hands a tensor's values to NumPy or Python")
        if func in (torch._fused_adam_, torch._fused_adamw_):
            return adam(func is torch._fused_adamw_, *args, **kwargs)
        if func is torch._foreach_norm:
            return [torch.linalg.vector_norm(x, *args[1:], **kwargs) for x in args[0]]
        if func in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu) and args[0].is_cuda:
            return getattr(aten, func.__name__).input.decompose(*args)  # cuDNN's own cannot be taped
        if func is nn.functional.one_hot and len(args) == 2:
            return (args[0][..., None] == torch.arange(args[1], device=args[0].device)).long()
        factor = {torch._foreach_add_: "alpha", torch._foreach_addcdiv_: "value"}.get(func)
        if isinstance(kwargs.get(factor), Tensor):
            rate = kwargs.pop(factor)
            args = args[0], [rate * change for change in args[1]], *args[2:]
        return func(*args, **kwargs)


@dataclass(frozen=True)
class Slot:
    """A tensor on a tape: the result of a step or, counting down from -1, an input."""

    index: int


class Tape(TorchDispatchMode):
    """Notes each tensor operation, and how to undo it."""

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[tuple[Any, Any, Any]] = []  # function, args, kwargs
        self.slots: dict[int, tuple[Slot, Tensor]] = {}  # holding each tensor keeps its id its own
        self.inputs: list[Tensor] = []  # the arguments, then all else that existed already, such as weights
        self.memory: set[int] = set()  # where those are stored
        self.outputs: list[Slot] = []
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        self.refer(arguments)

    def refer(self, value: Any) -> Any:
        """`value`, with a slot for each tensor."""
        if not isinstance(value, Tensor):
            return [*map(self.refer, value)] if isinstance(value, list | tuple) else value
        if id(value) not in self.slots:
            self.inputs.append(value)
            self.slots[id(value)] = Slot(-len(self.inputs)), value
            self.memory.add(value.untyped_storage().data_ptr())
        return self.slots[id(value)][0]

    def note(self, result: Any, func: Any, *args: Any, **kwargs: Any) -> Slot:
        slot = Slot(len(self.steps))
        self.steps.append((func, self.refer(args), {key: self.refer(item) for key, item in kwargs.items()}))
        if isinstance(result, Tensor):
            self.slots[id(result)] = slot, result
        elif isinstance(result, list | tuple):
            for i, item in enumerate(result):
                self.note(item, getitem, slot, i)
        return slot

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:  # a tensor made of Python's or NumPy's numbers
            self.note(x := args[0], torch.tensor, x.tolist(), dtype=x.dtype, device=x.device)
            return x
        by_mask = func is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
        sized_by_data = torch.Tag.dynamic_output_shape in func.tags and func is not aten.index.Tensor
        if by_mask or sized_by_data or torch.Tag.data_dependent_output in func.tags:
            raise Frozen("reads a tensor's value, for a branch, a shape or a Python number")
        self.refer([*args, *kwargs.values()])
        for i, formal in enumerate(func._schema.arguments):
            if formal.is_write or formal.name.startswith("running_"):  # batch normalisation does not declare
                written = args[i] if i < len(args) else kwargs.get(formal.name)
                for x in written if isinstance(written, list | tuple) else [written]:
                    if x is not None and x.untyped_storage().data_ptr() in self.memory:
                        self.overwritten.append((x, x.detach().clone()))
        self.note(result := func(*args, **kwargs), func, *args, **kwargs)
        return result

    def finish(self, results: list[Any], stepped: set[int]) -> None:
        """Make these the outputs, and undo all that was taped. `stepped` has the optimised weights' ids."""
        for item in results:
            if not isinstance(item, Tensor | SCALAR):
                raise Frozen(f"returns or logs a {type(item).__name__}, and not a tensor")
            if not stepped and getattr(item, "requires_grad", False):
                raise Frozen("returns a tensor whose gradient would be lost: call it under torch.no_grad()")
            if isinstance(item, Tensor):
                self.outputs.append(self.note(None, aten.clone.default, item))  # so that none is an input
        with torch.inference_mode():
            for tensor, content in reversed(self.overwritten):
                tensor.copy_(content)
            for x in self.inputs:
                if x.is_leaf and x.grad is not None and id(x.grad) in self.slots:
                    if id(x) not in stepped:
                        raise Frozen("leaves gradients that it does not apply: use backward(inputs=...)")
                    x.grad.fill_(torch.nan)  # a graph keeps none, so a stale one must not pass for new

    def module(self) -> fx.GraphModule:
        graph, nodes = fx.Graph(), {}
        for i in range(len(self.inputs)):
            nodes[Slot(-1 - i)] = graph.placeholder(f"input{i}")
        for i, (func, *given) in enumerate(self.steps):
            args, kwargs = tree_map_only(Slot, nodes.__getitem__, given)
            nodes[Slot(i)] = graph.call_function(func, tuple(args), kwargs)
        graph.output([nodes[slot] for slot in self.outputs])
        return fx.GraphModule({}, graph)


def product(a: Tensor, b: Tensor) -> Any:
    """MKL leaves AMD's AVX-512 unused, and takes half as long over a wide result as over a narrow one."""
    cpu, large = torch.cpu.get_capabilities(), a.numel() * b.shape[1] >= 2**20
    if large and a.dtype == torch.float32 and "AMD" in cpu["cpu_name"] and cpu.get("avx512_f"):
        return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    narrow = 1 < b.shape[1] < 32 and len(a) >= max(64, 4 * b.shape[1])
    return (b.T @ a.T).T.contiguous() if narrow else NotImplemented


def affine(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """The bias is added by the kernel that follows, where BLAS would first copy it into every row."""
    return alpha * (a @ b) + beta * bias


def moments(x: Tensor, dim: Any = None, *, correction: Any = 1, keepdim: bool = False) -> Any:
    """Batch normalisation's, in two passes. Inductor's single pass divides at every row."""
    if correction != 0 or not keepdim:
        return NotImplemented
    mean = x.mean(dim, keepdim=True)
    return (x - mean).square().mean(dim, keepdim=True), mean


def flattened(x: Tensor, shape: list[int]) -> Tensor:
    """Reorder a feature map in a loop of its own, which inductor can vectorise, and only then flatten it."""
    from torch._inductor.inductor_prims import force_stride_order

    return (force_stride_order(x, x.stride()) if x.ndim == 4 else x).view(shape)


ON_A_CPU = {
    aten.mm.default: product,
    aten.addmm.default: affine,
    aten.var_mean.correction: moments,
    aten._unsafe_view.default: flattened,
}


def build(tape: Tape, arguments: int, device: torch.device) -> Kernel:
    """Compile a tape. Torch keeps the result on disk, for later processes."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.decomposition import decompositions
    from torch._inductor.ir import TensorBox
    from torch._inductor.loop_body import LoopBody
    from torch._inductor.lowering import lowerings
    from torch._inductor.mkldnn_ir import LinearUnary

    bare: list[Kernel] = []

    def inner(module: Any, inputs: Any, **options: Any) -> Any:
        options["static_input_idxs"] = [*range(arguments, len(inputs))]  # which a CUDA graph may change
        kernel: Any = compile_fx_inner(module, inputs, **options)
        if (len(inputs), len(module.graph.output_node().args[0])) == (len(tape.inputs), len(tape.outputs)):
            bare.append(kernel.current_callable)  # autograd's wrappers would have nothing to do but take time
        return kernel

    def read_index(body: Any, buffer: str, read: Any = LoopBody.get_read_expr) -> Any:
        """Torch 2.13 also asks this of a loop that merely has to wait for the buffer, and crashes."""
        with suppress(KeyError):
            return read(body, buffer)

    def call_onednn(*args: Any) -> Any:
        """Inductor's own rule takes only constant weights."""
        return TensorBox.create(LinearUnary.create(*args))

    onednn = {op: call_onednn for op in lowerings if str(op) == "mkldnn._linear_pointwise.default"}
    cuda = device.type == "cuda"
    options = OPTIONS | {"cpp_wrapper": not cuda, "triton.cudagraphs": cuda}
    rules: Any = decompositions | ({} if cuda else ON_A_CPU)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        patch.object(LoopBody, "get_read_expr", read_index),
        patch.dict(lowerings, onednn),
    ):
        examples = [x.clone() if x.is_inference() else x.detach() for x in tape.inputs]
        whole: Any = compile_fx(tape.module(), examples, inner, options, rules)

    def wrapped(inputs: list[Tensor]) -> list[Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        with torch.no_grad():
            return [x.clone() for x in whole(*inputs)]  # a CUDA graph's next replay overwrites these

    return bare[0] if bare and not cuda else wrapped
