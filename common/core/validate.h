// Turns a caller's problem into one that backends can trust. Faults throw std::invalid_argument.
#pragma once

#include "core/flags.h"
#include "core/problem.h"

namespace te_rocm {

// What the problem is for decides which pointers it must have.
enum class Purpose { kRun, kSelect, kDropoutMask };

Problem default_problem();

// A well-aligned address that marks a tensor as present in a problem that is only planned.
inline void* placeholder() {
  alignas(256) static char byte;
  return &byte;
}

// A checked copy, normalised as backend.h promises. Reads through none of its pointers.
Problem validated(const Problem* problem, const Pass& pass, Purpose purpose, const Flags& flags);

// The part of validated() that checks pointers, shapes and strides, once the sizes are known good.
void validate_tensors(Problem& problem, Pass pass, Purpose purpose);

// Checks what the cu_seqlens arrays hold. On a GPU this waits for the stream.
void validate_sequence_lengths(const Problem& problem, void* stream);

}  // namespace te_rocm
