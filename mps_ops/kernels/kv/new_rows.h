// What kv_append does to a row on its way into the cache: it copies it, or it rotates and quantizes it.
#pragma once

#include "kernels/common/numbers.h"

template <typename Pointer>
struct Row {
  Pointer base;
  int64_t stride;

  FM_FUNC Pointer at(int column) const { return base + column * stride; }
};

using NewRow = Row<const device Element*>;

// One token's row of a rotary table.
struct TableRow {
  const device uchar* table;
  int64_t first;
  int64_t stride;
};

// A position that the tables lack gives NaN.
struct Angles {
  TableRow cosines;
  TableRow sines;
  int pairs;  // of columns that are rotated
  int storage;
  bool is_interleaved;
  bool is_known;
};

FM_FUNC Angles no_angles(const device uchar* unused) {
  return Angles{TableRow{unused, 0, 0}, TableRow{unused, 0, 0}, 0, kAbsent, false, true};
}

FM_FUNC Angles find_angles(const constant AppendParams& params, const device uchar* cosines, const device uchar* sines,
                           int64_t first_position, int token) {
  const constant RotaryParams& rotary = params.rotary;
  const int ahead = token * rotary.step;
  const bool is_known = 0 <= first_position && first_position < rotary.positions - ahead;
  const int64_t position = is_known ? first_position + ahead : 0;
  return Angles{TableRow{cosines, position * params.cosines.token, params.cosines.column},
                TableRow{sines, position * params.sines.token, params.sines.column},
                rotary.pairs,
                rotary.storage,
                rotary.is_interleaved != 0,
                is_known};
}

// How a number format is written. The whole SIMD-group writes a row together.
template <int Format>
struct Writer;

#if FM_COPIES_CHUNKS

// `Element` is a whole chunk here.
template <>
struct Writer<kPlain> {
  using Stored = Element;

  static FM_FUNC void write(Row<device Stored*> to, Row<device uchar*>, NewRow from, int columns, Angles, uint lane) {
    for (int column = int(lane); column < columns; column += kSimdWidth) *to.at(column) = *from.at(column);
  }
};

#else

FM_FUNC float entry_of(TableRow row, int pair, int storage) {
  return read_number(row.table, row.first + pair * row.stride, storage);
}

FM_FUNC float rotated(NewRow row, int column, Angles angles) {
  const float own = float(*row.at(column));
  if (column >= 2 * angles.pairs) return own;
  if (!angles.is_known) return NAN;
  const bool is_first = angles.is_interleaved ? (column & 1) == 0 : column < angles.pairs;
  const int distance = angles.is_interleaved ? 1 : angles.pairs;
  const int pair = angles.is_interleaved ? column / 2 : is_first ? column : column - distance;
  const float partner = is_first ? -float(*row.at(column + distance)) : float(*row.at(column - distance));
  return fma(own, entry_of(angles.cosines, pair, angles.storage),
             partner * entry_of(angles.sines, pair, angles.storage));
}

template <>
struct Writer<kPlain> {
  using Stored = Element;

  static FM_FUNC void write(Row<device Stored*> to, Row<device uchar*>, NewRow from, int columns, Angles angles,
                            uint lane) {
    for (int column = int(lane); column < columns; column += kSimdWidth) {
      *to.at(column) = column < 2 * angles.pairs ? Element(rotated(from, column, angles)) : *from.at(column);
    }
  }
};

// The largest in the lane's group. Adjacent lanes take adjacent columns, and the whole SIMD-group calls this together.
template <typename T>
FM_FUNC T max_in_group(T own) {
  static_assert(kGroupSize == 1 << 3, "three shuffles span a group");
  FM_EACH (bit, 3) own = max(own, simd_shuffle_xor(own, ushort(1 << bit)));
  return own;
}

struct Int8Value {
  int value;
  uint exponent;
};

// Likewise. Rounding first makes this the same as rotating in a call of its own. A lane past the row's end only takes
// part in the shuffles.
FM_FUNC Int8Value quantize(NewRow from, int column, int columns, Angles angles) {
  const float value = column < columns ? float(Element(rotated(from, column, angles))) : 0.0f;
  const uint exponent = exponent_for(max_in_group(as_type<uint>(value) & 0x7fffffffu));
  const float steps = exponent == kNanExponent ? 0.0f : rint(value * as_type<float>((254u - exponent) << 23));
  return Int8Value{max(min(int(steps), int(kMaxInt8)), -kMaxInt8), exponent};
}

template <>
struct Writer<kInt8> {
  using Stored = uchar;

  static FM_FUNC void write(Row<device Stored*> to, Row<device uchar*> exponents, NewRow from, int columns,
                            Angles angles, uint lane) {
    for (int first = 0; first < columns; first += kSimdWidth) {
      const int column = first + int(lane);
      const Int8Value own = quantize(from, column, columns, angles);
      if (column >= columns) continue;
      *to.at(column) = uchar(own.value & 0xff);
      if (column % kGroupSize == 0) *exponents.at(column / kGroupSize) = uchar(own.exponent);
    }
  }
};

template <>
struct Writer<kInt4> {
  using Stored = uchar;

  static FM_FUNC void write(Row<device Stored*> to, Row<device uchar*> exponents, NewRow from, int columns,
                            Angles angles, uint lane) {
    for (int first = 0; first < columns; first += kSimdWidth) {
      const int column = first + int(lane);
      const Int8Value own = quantize(from, column, columns, angles);
      const int lowest = -max_in_group(-own.value);
      const Int4Grid grid = grid_for(lowest, max_in_group(own.value), own.exponent);
      const int nibble = grid.nearest(own.value);
      const int next_nibble = simd_shuffle_xor(nibble, ushort(1));
      if (column >= columns) continue;
      if (column % 2 == 0) *to.at(column / 2) = uchar(nibble | next_nibble << 4);
      if (column % kGroupSize != 0) continue;
      *exponents.at(2 * (column / kGroupSize)) = uchar(grid.bits & 0xffu);
      *exponents.at(2 * (column / kGroupSize) + 1) = uchar(grid.bits >> 8);
    }
  }
};

#endif
