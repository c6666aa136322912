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

static_assert(kInt8GroupSize == 1 << 3, "three shuffles span a group");

template <>
struct Writer<kInt8> {
  using Stored = uchar;

  // Adjacent lanes take adjacent columns, so a group's lanes find their exponent by shuffles.
  static FM_FUNC void write(Row<device Stored*> to, Row<device uchar*> exponents, NewRow from, int columns,
                            Angles angles, uint lane) {
    for (int first = 0; first < columns; first += kSimdWidth) {
      const int column = first + int(lane);
      const float value = column < columns ? rotated(from, column, angles) : 0.0f;
      uint largest = as_type<uint>(value) & 0x7fffffffu;
      FM_EACH (bit, 3) largest = max(largest, simd_shuffle_xor(largest, ushort(1 << bit)));
      if (column >= columns) continue;
      const uint exponent = exponent_for(largest);
      const float steps = exponent == kNanExponent ? 0.0f : rint(value * as_type<float>((254u - exponent) << 23));
      *to.at(column) = uchar(max(min(int(steps), int(kMaxInt8)), -kMaxInt8) & 0xff);
      if (column % kInt8GroupSize == 0) *exponents.at(column / kInt8GroupSize) = uchar(exponent);
    }
  }
};

#endif
