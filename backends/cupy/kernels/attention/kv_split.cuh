// A sequence's keys in reach, and what a team does of them.
#pragma once
#include "attention/arguments.cuh"

// The part numbered `part` of `parts`. One of no parts says that the team has nothing left to do.
struct Stretch {
  u32 sequence, part, parts;
  Count length, first_key, end_key;
};

// Merging costs about as much as two rounds of a crew's chunks, so a sequence of no more chunks than this is never cut.
constexpr u32 SHORT = larger<u32>(5, 3 * CREW);

// EARLY is for use before `wait_for_previous_kernel`: see `read_index`.
template <bool EARLY> __device__ Count read_length(const Arguments& args, u32 sequence) {
  return smaller<i64>(larger<Length>(read_index<EARLY>(args.lengths.at(sequence)), 0), args.capacity);
}

__device__ inline Count oldest_key(const Arguments& args, Count length) {
  return length - smaller<Count>(length, args.reach);
}

__device__ inline Count count_chunks(const Arguments& args, Count length) {
  return ceil_div<Count>(length - oldest_key(args, length), KEYS);
}
