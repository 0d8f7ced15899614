// CUDA 12's runtime is CUDA 13's, with adapters for the functions whose arguments or meaning differ.
#pragma once

#include "interceptors/runtime/call.h"

// The name of the adapter for one of CUDA 12's symbols. protocol/generator/cuda12_exports.py looks for this macro.
#define CUDA12(symbol) fargpu_cuda12_##symbol
