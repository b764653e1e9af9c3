// All that a dialect must supply, declared for a C or C++ compiler.
#include <stdbool.h>

typedef unsigned uint, Constant;
typedef const uint* In;
typedef uint *Out, *Fault, *Shared;
typedef struct {
  uint x, y, z, w;
} uvec4;

#define FUNCTION static inline
#define STRUCT(name)        \
  typedef struct name name; \
  struct name
#define UNROLLED
#define to_float(x) ((float)(x))
#define to_int(x) ((int)(x))
#define to_uint(x) ((uint)(x))

extern const uint THREADS;
uint thread_id(void), group_id(void), extent(uint dim);
void sync(void);

uint load(In words, uint at), reload(Out words, uint at);
uvec4 load4(In words, uint at);
void store(Out words, uint at, uint word), store_half(Out words, uint at, uint bits);
void post(Shared board, uint at, uint word), report(Fault fault, uint index, uint bound);
uint peek(Shared board, uint at);

float as_float(uint bits), from_half(uint bits);
uint as_uint(float value), to_half(float value);

float mad(float a, float b, float c);
float single(float x), single_of_two(float a, float b);
#define exp single
#define log single
#define sqrt single
#define sin single
#define cos single
#define floor single
#define fabs single
#define fmax single_of_two
