// The device's cooperative matrices: M x K halves times K x N halves, summed in f32. The tests
// replace this file to emulate shapes that their device lacks.
#define Left coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define load_left coopMatLoad
#define load_right coopMatLoad
#define load_sums coopMatLoad
#define each_times(a, b) ((a) * (b))
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

// Orders one subgroup's own writes to shared memory and its reads of them.
void subgroup_sync() {
  controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared,
                 gl_SemanticsAcquireRelease);
}
