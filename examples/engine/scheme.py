"""Checks a checkpoint's `quantization_config`.

Each module's tensors show whether and how it is quantised, so the lists of exceptions
(`modules_to_not_convert`, `ignore`, `dynamic`) need no matching. What tensors cannot show is here.
"""

from typing import Any

GROUP_SIZES = (32, 64, 128, -1)
BLOCK = 128


class Scheme:
    def __init__(self, given: dict[str, Any] | None) -> None:
        self.method: str | None = None
        self.format: str | None = None  # of `qweight`: "awq", "gptq" or "gptq_v2"
        self.blocks = False  # whether fp8 scales may be for blocks
        if not given:
            return
        self.method = str(given.get("quant_method")).lower()
        if self.method == "awq":
            self._awq(given)
        elif self.method == "gptq":
            self._gptq(given)
        elif self.method == "fp8":
            self._fp8(given)
        elif self.method == "compressed-tensors":
            self._compressed_tensors(given)
        elif self.method != "mxfp4":
            raise ValueError(
                f"quant_method={self.method!r} is not supported: it must be awq, gptq, fp8, mxfp4 "
                "or compressed-tensors"
            )

    def _awq(self, given: dict[str, Any]) -> None:
        self.format = "awq"
        self._expect(given, bits=[4], group_size=GROUP_SIZES, zero_point=[True])
        self._expect(given, version=["gemm"], checkpoint_format=["gemm"], format=["gemm"])

    def _gptq(self, given: dict[str, Any]) -> None:
        self.format = given.get("checkpoint_format") or given.get("format") or "gptq"
        self._expect({"checkpoint_format": self.format}, checkpoint_format=["gptq", "gptq_v2"])
        self._expect(given, is_marlin_format=[False], pack_dtype=["int32"], rotation=[])
        for part in (given, *(given.get("dynamic") or {}).values()):
            self._expect(part or {}, bits=[4], group_size=GROUP_SIZES)

    def _fp8(self, given: dict[str, Any]) -> None:
        self.blocks = bool(given.get("weight_block_size"))
        self._expect(given, weight_block_size=[[BLOCK, BLOCK]], fmt=["e4m3"])
        self._expect(given, activation_scheme=["dynamic", "static"])

    def _compressed_tensors(self, given: dict[str, Any]) -> None:
        formats = ["pack-quantized", "float-quantized", "naive-quantized", "mixed-precision"]
        self._expect(given, format=formats, transform_config=[{}])
        self._expect(given.get("sparsity_config") or {}, "sparsity_config.", format=["dense"])
        for group in (given.get("config_groups") or {}).values():
            weights, inputs = group.get("weights") or {}, group.get("input_activations")
            self._expect(group, format=formats, output_activations=[])
            if weights.get("type") == "int":
                self._expect(weights, "int weights of ", num_bits=[4], group_size=GROUP_SIZES)
                self._expect(weights, "int weights of ", strategy=["group", "channel"])
                self._expect(group, "int weights and ", input_activations=[])
                continue
            self.blocks |= weights.get("strategy") == "block"
            self._expect(
                weights, "float weights of ", num_bits=[8], symmetric=[True],
                strategy=["tensor", "channel", "block"], block_structure=[[BLOCK, BLOCK]],
            )  # fmt: skip
            if not inputs:
                raise self._error("float weights and input_activations=None")
            self._expect(
                inputs, "inputs of ", type=["float"], num_bits=[8], symmetric=[True],
                strategy=["tensor", "token", "group"], group_size=[BLOCK],
            )  # fmt: skip

    def _expect(self, given: dict[str, Any], what: str = "", **allowed: Any) -> None:
        """Each of these settings is absent, None or one of its allowed values."""
        for key, values in allowed.items():
            value = given.get(key)
            if value is not None and (value.lower() if type(value) is str else value) not in values:
                raise self._error(f"{what}{key}={value!r}")

    def _error(self, setting: str) -> ValueError:
        return ValueError(f"{self.method} with {setting} is not supported")
