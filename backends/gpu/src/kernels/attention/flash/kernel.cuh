// A cube of flash attention is warp-specialised: its consumer warps come first, and then its producer warps. Its shared
// memory holds the barriers, a tile of queries, and the ring.

template <class Shape, class Hooks> DEVICE void flash_attention(const Hooks& hooks) {
  // With two warpgroups of consumers, a cube starts with 168 registers for each unit, and the producers pass theirs on.
  constexpr bool SHARES_REGISTERS = Shape::CONSUMER_WARPS > 4;
  constexpr int PRODUCER_REGISTERS = Shape::IS_QUANTISED ? 56 : 40;
  constexpr int CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / 2;
  static_assert(Shape::STAGES >= 2, "a stage is released only after the next has arrived");
  static_assert((2 * Shape::STAGES + 1) * sizeof(Barrier) <= Shape::BARRIER_BYTES);

  admit_next_launch();
  WorkQueue<Shape> work;
  WorkItem item;
  if (!work.next(hooks, item)) {
    if (blockIdx.y == 0) await_inputs();
    return;
  }

  Barrier* full = (Barrier*)dynamic_shared_mem;
  Barrier* empty = full + Shape::STAGES;
  Barrier* consumer_barrier = empty + Shape::STAGES;
  unsigned char* queries = dynamic_shared_mem + Shape::BARRIER_BYTES;
  const FlashRing<Shape> ring = {queries + 2 * Shape::TILE_QUERIES * Shape::QUERY_COLUMNS, full, empty};
  if (threadIdx.x < Shape::STAGES) {
    init(full + threadIdx.x, PRODUCER_WARPS * FILL_ARRIVALS);
    init(empty + threadIdx.x, Shape::CONSUMER_WARPS);
  }
  if (threadIdx.x == 0) init(consumer_barrier, Shape::CONSUMER_WARPS);
  fence_async();
  __syncthreads();
  await_inputs();

  const int warp = warp_index();
  if (warp >= Shape::CONSUMER_WARPS) {
    if constexpr (SHARES_REGISTERS) release_registers<PRODUCER_REGISTERS>();
    Producer<Shape, Hooks>{hooks, ring, (threadIdx.x - 32 * Shape::CONSUMER_WARPS) % PRODUCER_UNITS}.run(work, item);
  } else {
    if constexpr (SHARES_REGISTERS) acquire_registers<CONSUMER_REGISTERS>();
    Consumer<Shape, Hooks>{hooks, ring, queries, consumer_barrier, warp}.run(work, item);
  }
}
