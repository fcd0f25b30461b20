// How the cubes of flash attention share out a batch. The grid is fixed, so that a CUDA graph can replay it, and each
// cube finds its own work in the batch table.
//
// A KV head's queries are numbered [row of the batch][head in its group], and a *tile* is up to Shape::TILE_QUERIES of
// them that read the same keys. A *work item* is one tile of one KV head, with one KV chunk if its segment uses
// split-KV and otherwise with all. Items are numbered with the longest first, and assigned to the cubes forwards and
// backwards in turn.

struct Segment {
  unsigned first_row;
  unsigned tokens;
  // With split-KV, the chunks that any of the segment's tokens sees. Otherwise 0 and 1.
  unsigned first_chunk;
  unsigned end_chunk;
  unsigned is_split;
};

// A range of the keys of a sequence, or of a token's selection.
struct KeyRange {
  int first;
  int end;
};

struct WorkItem {
  int first_query;
  int end_query;
  int kv_head;
  // The keys that any of the item's queries sees. The range is empty only for the tokens before a sequence's first
  // whole block.
  KeyRange keys;
  bool is_split;
};

DEVICE int divide_up(int dividend, int divisor) { return (dividend + divisor - 1) / divisor; }

// A cube's position among the batch's work items. Each warp keeps its own, and all its lanes call `next` together.
template <class Shape>
struct WorkQueue {
  static constexpr int TILES_PER_TOKEN = (Shape::GROUP + Shape::TILE_QUERIES - 1) / Shape::TILE_QUERIES;

  int items_taken = 0;
  // The lanes look at 32 segments at a time, from this one.
  int first_segment = 0;
  int items_before = 0;

  // Finds the cube's next item, or returns false if it has had them all.
  template <class Hooks> DEVICE bool next(const Hooks& hooks, WorkItem& item) {
    const int lane = lane_index();
    int segments;
    hooks.count_segments(segments);
    while (first_segment < segments) {
      Segment segment = {};
      if (first_segment + lane < segments) hooks.segment(first_segment + lane, segment);
      const int count = tiles(segment) * Shape::KV_HEADS * (segment.end_chunk - segment.first_chunk);
      int running_count = count;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(ALL_LANES, running_count, distance);
        if (lane >= distance) running_count += earlier;
      }

      const int turn = items_taken % 2 == 0 ? blockIdx.y : gridDim.y - 1 - blockIdx.y;
      const int wanted = items_taken * gridDim.y + turn - items_before;
      const int owner = __popc(__ballot_sync(ALL_LANES, running_count <= wanted));
      if (owner == 32) {
        items_before += __shfl_sync(ALL_LANES, running_count, 31);
        first_segment += 32;
        continue;
      }

      items_taken++;
      WorkItem found = {};
      if (lane == owner) found = item_of(hooks, segment, running_count - 1 - wanted);
      const auto from_owner = [&](int value) ALWAYS_INLINE { return __shfl_sync(ALL_LANES, value, owner); };
      item = {from_owner(found.first_query), from_owner(found.end_query), from_owner(found.kv_head),
              {from_owner(found.keys.first), from_owner(found.keys.end)},
              Shape::SPLITS_ALL || from_owner(found.is_split) != 0};
      if (!item.is_split || item.keys.first < item.keys.end) return true;
    }
    return false;
  }

  // The tiles of a segment, for each KV head. In sparse attention each token has its own selection, so it shares no
  // tile.
  static DEVICE int tiles(const Segment& segment) {
    if (Shape::HAS_LISTS) return segment.tokens * TILES_PER_TOKEN;
    return divide_up(segment.tokens * Shape::GROUP, Shape::TILE_QUERIES);
  }

  // A segment's items are [chunk][tile][KV head], which puts the shortest first.
  template <class Hooks> static DEVICE WorkItem item_of(const Hooks& hooks, const Segment& segment, unsigned nth) {
    const int tile = nth / Shape::KV_HEADS % tiles(segment);
    const int chunk = segment.first_chunk + nth / Shape::KV_HEADS / tiles(segment);
    const int first_row = segment.first_row + (Shape::HAS_LISTS ? tile / TILES_PER_TOKEN : 0);
    const int end_row = first_row + (Shape::HAS_LISTS ? 1 : segment.tokens);

    WorkItem item;
    const int tiles_before = Shape::HAS_LISTS ? tile % TILES_PER_TOKEN : tile;
    item.first_query = first_row * Shape::GROUP + tiles_before * Shape::TILE_QUERIES;
    item.end_query = min(item.first_query + Shape::TILE_QUERIES, end_row * Shape::GROUP);
    item.kv_head = nth % Shape::KV_HEADS;
    item.is_split = segment.is_split;

    KeyRange of_first;
    KeyRange of_last;
    hooks.visible(item.first_query / Shape::GROUP, of_first);
    hooks.visible((item.end_query - 1) / Shape::GROUP, of_last);
    item.keys = {of_first.first, of_last.end};
    if (segment.is_split) {
      KeyRange of_chunk;
      hooks.chunk_start(chunk, of_chunk.first);
      hooks.chunk_start(chunk + 1, of_chunk.end);
      item.keys = {max(item.keys.first, of_chunk.first), min(item.keys.end, of_chunk.end)};
    }
    return item;
  }
};

// An item's keys pass through the ring in blocks of Shape::BLOCK_KEYS, aligned to key 0. There is at least one block.
template <class Shape> DEVICE KeyRange blocks_of(const WorkItem& item) {
  return {item.keys.first & -Shape::BLOCK_KEYS, max(item.keys.end, 1)};
}
