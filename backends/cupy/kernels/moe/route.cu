// Top-k routing from given logits, with a warp for each token.
#include "moe/top_k.cuh"

struct Arguments {
  View<const Logit, 2> logits;
  Routing routing;
};

extern "C" __global__ void __launch_bounds__(32 * ROUTING_WARPS) route(const __grid_constant__ Arguments args) {
  const i64 token = i64(blockIdx.x) * ROUTING_WARPS + warp_id();
  pdl_wait();
  if (token >= args.routing.tokens) return;
  const View<const Logit, 1> logits{&args.logits.at(token, 0), {args.logits.stride[1]}};
  route_token(args.routing, token, ExpertValues(logits), ExpertValues(args.routing.bias));
}
