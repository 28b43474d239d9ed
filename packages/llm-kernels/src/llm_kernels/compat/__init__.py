"""Drop-in modules, each named after the library whose signatures it has.

An op writes nothing when it refuses a call. So where looking for an unusual call would slow the
usual one, a function tries its op first, and converts the arguments only after a refusal. Dynamo
cannot catch a refusal, and always takes the second way.
"""
