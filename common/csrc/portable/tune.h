// TEMPORARY: run-time knobs for tuning sweeps.
#pragma once
#ifdef LLM_KERNELS_TUNING
extern "C" int llm_kernels_knob(const char* name, int fallback);
#define TUNE(name, fallback) llm_kernels_knob(#name, fallback)
#else
#define TUNE(name, fallback) (fallback)
#endif
