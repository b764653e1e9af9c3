// A work group's tile of a product in f32: TALL rows by BROAD columns, summed STEP terms at a time
// through the board. A team of ABREAST threads has OWN_ROWS rows, and each of them has every
// ABREAST-th column, so 12 reads of the board feed 32 products and no two meet in a bank.
#define ABREAST 8u
#define OWN_ROWS 4u
#define OWN_COLUMNS 8u
#define BROAD 64u
#define MOST_THREADS 128u  // With more, the two sides would not fit the board.
#define SHARED_DEPTH 17u

#define TALL (THREADS / ABREAST * OWN_ROWS)
#define STEP (THREADS / 8u)
#define CELLS (OWN_ROWS * OWN_COLUMNS)

STRUCT(Block) { float cells[CELLS]; };

// Rows that are `stride` apart. Past its edges it reads as zeros.
STRUCT(Matrix) {
  In words;
  uint start;
  uint stride;
  uint rows;
  uint columns;
};

FUNCTION Matrix make_matrix(In words, uint start, uint stride, uint rows, uint columns) {
  Matrix made;
  made.words = words;
  made.start = start;
  made.stride = stride;
  made.rows = rows;
  made.columns = columns;
  return made;
}

FUNCTION uint entry_of(Matrix m, uint row, uint column) {
  return row < m.rows && column < m.columns ? load(m.words, m.start + row * m.stride + column) : 0u;
}

FUNCTION uint tiles_of(uint count, uint length) { return (count + length - 1u) / length; }

// Where this thread's cells are in the tile.
FUNCTION uint own_row(uint i) { return thread_id() / ABREAST * OWN_ROWS + i; }
FUNCTION uint own_column(uint j) { return thread_id() % ABREAST + j * ABREAST; }

// A term's line of the board has the left side's rows, and then the right side's columns.
FUNCTION uint left_at(uint term, uint row) { return term * (TALL + BROAD + 2u) + row; }
FUNCTION uint right_at(uint term, uint column) { return left_at(term, TALL + column); }

// These two put a step's terms on the board, for `count` rows or columns of the tile, from `place`
// in each line. The terms are the columns of `m` in the first, and its rows in the second.
FUNCTION void stage_columns(Shared board, uint place, uint count, Matrix m, uint row, uint term) {
  for (uint turn = 0u; turn < count * STEP / THREADS; ++turn) {
    uint i = turn * THREADS + thread_id();
    post(board, left_at(i % STEP, place + i / STEP), entry_of(m, row + i / STEP, term + i % STEP));
  }
}

FUNCTION void stage_rows(Shared board, uint place, uint count, Matrix m, uint term, uint column) {
  for (uint turn = 0u; turn < count * STEP / THREADS; ++turn) {
    uint i = turn * THREADS + thread_id();
    uint word = entry_of(m, term + i / count, column + i % count);
    post(board, left_at(i / count, place + i % count), word);
  }
}

FUNCTION Block blank_block() {
  Block block;
  UNROLLED for (uint i = 0u; i < CELLS; ++i) block.cells[i] = 0.0f;
  return block;
}

// Adds the products of what has been staged. Teams past the tile's first `rows` only wait. The
// whole work group must call it.
FUNCTION Block add_step(Shared board, Block sums, uint rows) {
  sync();
  for (uint term = 0u; term < (own_row(0u) < rows ? STEP : 0u); ++term) {
    float left[OWN_ROWS];
    UNROLLED for (uint i = 0u; i < OWN_ROWS; ++i) {
      left[i] = as_float(peek(board, left_at(term, own_row(i))));
    }
    UNROLLED for (uint j = 0u; j < OWN_COLUMNS; ++j) {
      float right = as_float(peek(board, right_at(term, own_column(j))));
      UNROLLED for (uint i = 0u; i < OWN_ROWS; ++i) {
        sums.cells[i * OWN_COLUMNS + j] = mad(left[i], right, sums.cells[i * OWN_COLUMNS + j]);
      }
    }
  }
  sync();
  return sums;
}

// The tile has `rows` by `columns` cells of y, from `start`, unless it is smaller than that.
FUNCTION void store_block(Out y, Block block, uint start, uint stride, uint rows, uint columns) {
  UNROLLED for (uint i = 0u; i < CELLS; ++i) {
    uint row = own_row(i / OWN_COLUMNS), column = own_column(i % OWN_COLUMNS);
    if (row < rows && column < columns)
      store_float(y, start + row * stride + column, block.cells[i]);
  }
}
