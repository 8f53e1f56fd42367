// Tuning constants of the CPU kernels. None of them changes a result.
#pragma once

#include "core/tuning.h"

namespace jaxkern::tuning::cpu {

constexpr u64 kCacheLine = 64;
constexpr u64 kTileBytes = 256;       // Accumulators that stay in registers.
constexpr u64 kSlabBytes = 2048;      // Accumulators of a long segment that advance together.
constexpr u64 kWindowRows = 512;      // Rows of a reduction that are looked up at once.
constexpr u64 kPrefetchSegments = 8;  // How far ahead an update in place asks for its destination.

}  // namespace jaxkern::tuning::cpu
