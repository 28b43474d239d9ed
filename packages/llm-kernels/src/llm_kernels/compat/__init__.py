"""Drop-in modules with other libraries' signatures: `vllm` and `sglang`.

An op writes nothing when it refuses a call. So where looking for an unusual call would slow the
usual one, a function tries its op first, and converts the arguments only after a refusal. Dynamo
cannot catch a refusal, and always takes the second way.
"""
