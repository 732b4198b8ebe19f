"""What fxfuse's plan should reach with default options: launches, and bytes as a multiple of the floor."""

from __future__ import annotations

import re

TARGETS = {
    **dict.fromkeys(
        ["bias_gelu", "swiglu", "swiglu_packed", "lstm_cell", "box_iou", "transposed_add"], (1, 1.01)
    ),
    **dict.fromkeys(["residual_rmsnorm", "layernorm", "softmax_4k", "softmax_32k"], (1, 1.01)),
    **dict.fromkeys(["swiglu_train", "swiglu_packed_train", "cross_entropy"], (2, 1.01)),
    # Eager's backward reads no large argument of these three, so each writes one more tensor to save.
    # With numerics="fast" they read their arguments again, and move 1.00, 1.01 and 1.00.
    "bias_gelu_train": (3, 1.21),
    "residual_rmsnorm_train": (3, 1.14),
    "cross_entropy_train": (3, 1.34),
    "layernorm_train": (3, 1.05),
    **dict.fromkeys(["adamw_loop", "adamw_foreach"], (5, 1.01)),
    "softmax_128k": (2, 1.51),
    "column_sum": (2, 1.02),
    "rope": (1, 1.02),
    "rope_train": (2, 1.02),
    "lstm_cell_train": (3, 1.10),
    "groupnorm_silu": (3, 1.53),
    # On torch 2.11, eager saves a contiguous copy of a channels-last argument. On 2.14 this moves 1.60.
    "groupnorm_silu_train": (7, 1.81),
    "batchnorm_relu": (3, 1.53),
    "batchnorm_relu_train": (6, 1.65),
    "cat_matmul": (4, 2.30),  # its partial products are float32. With numerics="fast": 3 and 1.43
    "llama_decode": (13, 1.01),
    "llama_train": (37, 9.00),
    "bert": (10, 13.4),
    "bert_train": (30, 16.0),
}
_LIBRARY_CALL = re.compile(
    r"(add|b|badd)?b?mm|matmul|linear|upload_table|.*(convolution|conv\dd|attention).*"
)


def is_library_call(op: str) -> bool:
    """A target is met only if every eager call is a matmul, a convolution or attention.

    The upload of a table of pointers is listed among them, and counts only as a launch.
    """
    return any(_LIBRARY_CALL.fullmatch(part.rstrip("_")) for part in op.split("."))
