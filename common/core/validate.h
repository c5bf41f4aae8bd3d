// Turns a caller's problem into one that backends can trust. Faults throw std::invalid_argument.
#pragma once

#include "core/flags.h"
#include "core/problem.h"

namespace te_rocm {

// What the problem is for decides which pointers it must have.
enum class Purpose { kRun, kSelect, kDropoutMask, kCast };

Problem default_problem();

void drop_fields_of_other_pass(Problem& problem, Pass pass);

// A well-aligned address that marks a tensor as present in a problem that is only planned.
inline void* placeholder() {
  alignas(256) static char byte;
  return &byte;
}

// A checked copy, normalised as backend.h promises. Reads through none of its pointers.
Problem validated(const Problem* problem, const Pass& pass, Purpose purpose, const Flags& flags);

// The part of validated() that checks pointers, shapes and strides, once the sizes are known good.
void validate_tensors(Problem& problem, Pass pass, Purpose purpose);

// The part of validated() that checks `fp8`, apart from its descales.
void validate_fp8(Problem& problem, Pass pass, Purpose purpose);

// The family of a GPU's FP8 kernels; none for an index that names no GPU.
NVTEAttnFp8Family fp8_family_of(int device);

// A checked cast, as Backend::plan_cast takes it.
Problem validated_cast(const NVTEAttnCast* cast, const Flags& flags);

// Checks what the cu_seqlens arrays hold. On a GPU this waits for the stream.
void validate_sequence_lengths(const Problem& problem, void* stream);

}  // namespace te_rocm
