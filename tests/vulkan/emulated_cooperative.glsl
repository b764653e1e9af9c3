// Stands in for cooperative.glsl, with a coopmat<> of any shape made of plain arithmetic: lavapipe
// has only 8x8x8, and GPUs have larger ones. Element e, by rows, is entry e / 16 of lane e % 16.
#define Left mat4
#define Right mat4
#define Sums mat4
#define BY_ROWS 0
#define BY_COLUMNS 1
#define each_times matrixCompMult
#define ENTRY(matrix, e) matrix[(e) / 64u][(e) / 16u % 4u]
#define EACH(e, count) [[dont_unroll]] for (uint e = gl_SubgroupInvocationID; e < (count); e += 16u)

void subgroup_sync() { subgroupBarrier(); }

// Starts and strides count an array's own elements: eight halves, four floats or one.
uint per_unit(uvec4 unit) { return 8u; }
uint per_unit(vec4 unit) { return 4u; }
uint per_unit(float unit) { return 1u; }
float part_of(uvec4 unit, uint at) { return unpackHalf2x16(unit[at / 2u])[at % 2u]; }
float part_of(float unit, uint at) { return unit; }
void put(inout vec4 unit, uint at, float value) { unit[at] = value; }
void put(inout float unit, uint at, float value) { unit = value; }

#define LOAD(matrix, rows, columns, array, start, stride, order)                             \
  EACH(_e, rows* columns) {                                                                  \
    uint _line = order == BY_ROWS ? _e / columns : _e % columns;                             \
    uint _at = order == BY_ROWS ? _e % columns : _e / columns, _per = per_unit(array[0]);    \
    ENTRY(matrix, _e) = part_of(array[(start) + _line * (stride) + _at / _per], _at % _per); \
  }
#define load_left(matrix, array, start, stride, order) \
  LOAD(matrix, M, K, array, start, stride, order)
#define load_right(matrix, array, start, stride, order) \
  LOAD(matrix, K, N, array, start, stride, order)
#define load_sums(matrix, array, start, stride, order) \
  LOAD(matrix, M, N, array, start, stride, order)

// Lanes take turns, since a unit is read and written whole.
#define coopMatStore(matrix, array, start, stride, order)                               \
  EACH(_e, M* N) {                                                                      \
    uint _per = per_unit(array[0]), _at = _e % N;                                       \
    [[dont_unroll]] for (uint _turn = 0u; _turn < _per; ++_turn) {                      \
      if (_at % _per == _turn)                                                          \
        put(array[(start) + _e / N * (stride) + _at / _per], _turn, ENTRY(matrix, _e)); \
      subgroupBarrier();                                                                \
    }                                                                                   \
  }

shared float lefts[4][M * K], rights[4][K * N];

Sums emulated_product(Left left, Right right, Sums sums) {
  EACH(e, M * K) lefts[gl_SubgroupID][e] = ENTRY(left, e);
  EACH(e, K * N) rights[gl_SubgroupID][e] = ENTRY(right, e);
  subgroupBarrier();
  EACH(e, M * N) {
    [[dont_unroll]] for (uint k = 0u; k < K; ++k) {
      ENTRY(sums, e) += lefts[gl_SubgroupID][e / N * K + k] * rights[gl_SubgroupID][k * N + e % N];
    }
  }
  subgroupBarrier();
  return sums;
}
#define coopMatMulAdd emulated_product
