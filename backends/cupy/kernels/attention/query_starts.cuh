// Where each sequence's tokens begin among the query tokens of a ragged batch.
#pragma once
#include "common/types.cuh"

// Without `starts`, every sequence has the same number of tokens.
struct QueryStarts {
  View<const Start, 1> starts;
  i64 batch, tokens;

  __device__ int at(int sequence) const {
    return starts.data ? clamp<i64>(starts.at(sequence), 0, tokens) : sequence * (u32(tokens) / u32(batch));
  }

  // Returns a token's sequence by bisection, or -1 for padding.
  __device__ int sequence_of(int token) const {
    int low = 0, high = batch;
    if (token < at(low) || token >= at(high)) return -1;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (at(middle) <= token ? low : high) = middle;
    }
    return low;
  }
};
