// Joining the parts of a row: first a crew's warps', then those of the teams that share the sequence.
//
// Teams meet in groups of FAN. The last of a group to arrive merges it, always in the same order, and goes on to a
// meeting of groups in the first member's name.
#pragma once
#include "attention/arrival_counter.cuh"
#include "attention/kv_split.cuh"

constexpr float LOG2_E = 1.44269504089f, LN_2 = 0.69314718056f;

// The maximum of no logits. It is finite, so that subtracting it from itself makes no NaN.
constexpr float LOWEST = -3e38f;

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000); }

__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

class Merger {
 public:
  __device__ Merger(const Arguments& args, const Seat& seat, const Stretch& stretch)
      : args(args), seat(seat), stretch(stretch) {}

  // Streaming the cache has long since pushed the scratch out of L2.
  __device__ void prefetch() const {
    if (stretch.parts == 1 || thread_in_crew() >= seat.rows) return;
    prefetch_line(slot(stretch.part)[lane()].log_weight);
    prefetch_line(counter(group_of(stretch.part, 0)));
  }

  // Each warp's ROWS parts lie `warp_bytes` after the one before's.
  __device__ void run(const Part* of_warps, u32 warp_bytes, bool& verdict) const {
    Group group = group_of(stretch.part, 0);
    Meeting meeting(counter(group));
    sync_crew();
    merge<CREW>(of_warps, warp_bytes, CREW, 0, group);
    while (group.members > 1 && meeting.arrive_last(group.members, verdict)) {
      const Group met = group;
      group = group_of(met.first, met.level + 1);
      meeting = Meeting(counter(group));
      const u32 bytes_apart = met.spacing() * ROWS * sizeof(Part);
      if (met.members == 2)
        merge<2>(slot(met.first), bytes_apart, 2, met.level, group);
      else
        merge<FAN>(slot(met.first), bytes_apart, met.members, met.level, group);
    }
    sync_crew();
  }

 private:
  using Columns = Run<float, 4>;
  static constexpr u32 FAN_BITS = 4, FAN = 1 << FAN_BITS;

  // Parts `first`, `first + spacing()` and so on, of which this crew brings `mine`. With one member, the row is whole.
  struct Group {
    u32 level, mine, first, members;
    __device__ u32 spacing() const { return 1 << FAN_BITS * level; }
  };

  // The lowest from this level up in which there is anyone to meet.
  __device__ Group group_of(u32 mine, u32 level) const {
    for (Group group{level, mine}; group.spacing() < stretch.parts; ++group.level) {
      group.first = mine & -(group.spacing() * FAN);
      group.members = smaller(((stretch.parts - 1 - group.first) >> FAN_BITS * group.level) + 1, FAN);
      if (group.members > 1) return group;
    }
    return {0, 0, 0, 1};
  }

  // Two sequences have at most one team in common, so their slots are apart; and no team is second in two groups.
  __device__ u32 first_crew() const { return seat.place * u32(args.teams) + seat.team - stretch.part; }
  __device__ Part* slot(u32 part) const { return args.parts + (2 * first_crew() + part) * ROWS; }
  __device__ u64* counter(const Group& group) const {
    return group.members > 1 ? args.counters() + first_crew() + group.first + group.spacing() : nullptr;
  }

  // A thread takes four columns of a row. It loads every part before it uses any, so they cost one trip to L2.
  template <int MOST>
  __device__ void merge(const Part* parts, u32 bytes_apart, u32 count, u32 level, const Group& next) const {
#pragma unroll 1
    for (u32 task = thread_in_crew(); task < seat.rows * (WIDTH / 4); task += 32 * CREW) {
      const u32 row = task / (WIDTH / 4), d = task % (WIDTH / 4) * 4;
      float log_weights[MOST], maximum = LOWEST, total = 0;
      Columns means[MOST], sums = {};
#pragma unroll
      for (int i = 0; i < MOST; ++i) {
        const Part& part = *reinterpret_cast<const Part*>(reinterpret_cast<const u8*>(parts + row) + i * bytes_apart);
        log_weights[i] = i < count ? part.log_weight[level] : minus_infinity();
        means[i] = i < count ? Columns::load(part.mean, 1, d) : Columns{};
      }
      for (const float each : log_weights) maximum = fmaxf(maximum, each);
#pragma unroll
      for (int i = 0; i < MOST; ++i) {
        const float weight = power_of_two(log_weights[i] - maximum);
        total += weight;
        for (int j = 0; j < 4; ++j) sums.at[j] += weight * means[i].at[j];
      }
      for (float& sum : sums.at) sum *= total == 0 ? 0 : __fdividef(1, total);
      store(row, d, sums, maximum + __log2f(total), next);
    }
  }

  __device__ void store(u32 row, u32 d, const Columns& mean, float log_weight, const Group& next) const {
    if (next.members > 1) {
      Part& part = slot(next.mine)[row];
      mean.store(part.mean + d);
      if (d == 0) part.log_weight[next.level] = log_weight;
      return;
    }
    const i64 place = (stretch.sequence * args.tokens + seat.token(row)) * args.kv_heads * RATIO + seat.head(row);
    constexpr int RUN = OUT_ALIGNED ? 4 : 1;
#pragma unroll
    for (int first = 0; first < 4; first += RUN) {
      Run<Out, RUN> run;
      for (int j = 0; j < RUN; ++j) run.at[j] = from_float<Out>(mean.at[first + j]);
      if (d + first < HEAD_DIM) run.store(args.out + place * HEAD_DIM + d + first);
    }
    if (args.lse && d == 0) args.lse[place] = log_weight * LN_2;
  }

  const Arguments& args;
  const Seat& seat;
  const Stretch& stretch;
};
