"""Coalesced calls whose members are not alike."""

from typing import Any

from harness.fixes._patching import Fix, Function, Patcher, without_gloo


def _install_gloo_unlike_gathers(patcher: Patcher) -> None:
    def call_kernel(kernel: Function, tensors: Any, *rest: Any, **keywords: Any) -> Any:
        if len({tensor.dtype for tensor in tensors}) < 2:
            return kernel(tensors, *rest, **keywords)
        return [kernel([tensor], *rest, **keywords)[0] for tensor in tensors]

    def call_method(method: Function, group: Any, outputs: Any, inputs: Any, *options: Any) -> Any:
        if len({tensor.dtype for tensor in inputs}) < 2:
            return method(group, outputs, inputs, *options)
        for output, tensor in zip(outputs[:-1], inputs[:-1], strict=True):
            method(group, [output], [tensor], *options).wait()
        return method(group, outputs[-1:], inputs[-1:], *options)

    patcher.gloo_kernel("all_gather_into_tensor_coalesced", call_kernel)
    patcher.gloo_methods(["allgather_into_tensor_coalesced", "all_gather_single_coalesced"], call_method)


GLOO_UNLIKE_GATHERS = Fix(
    "gloo_unlike_gathers", "a coalesced gather on Gloo takes unlike dtypes", without_gloo, _install_gloo_unlike_gathers
)
