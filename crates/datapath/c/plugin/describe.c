/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Turns the declarations in TP_AUTHOR into data and types, for `twinpath build` to read. */
#include <twinpath/shared.h>

#include "prelude.h"

/* The other builds check the scratch. They have shared.h only if the author includes it. */
#undef TP_SCRATCH_BYTES
#define TP_SCRATCH_BYTES (TP_SCRATCH_WORDS * 8)

#define TP_DESCRIBED(section) TP_SECTION(".rodata." section)

#undef TP_COUNTERS
#undef TP_DROPS
#undef TP_COUNTS
#define TP_COUNTERS(...)                                                        \
	const struct tp_described_counter                                       \
		tp_names[TP_ROWS_OF(struct tp_described_counter, __VA_ARGS__) * \
			 TP_ROW_COUNTERS] TP_DESCRIBED("counters") = { __VA_ARGS__ }
/* clang-format off */
#define TP_DROPS(name) { true, name }
#define TP_COUNTS(name) { false, name }
/* clang-format on */
struct tp_described_counter {
	bool drops;
	char name[63];
};

#undef TP_DEFAULTS
#define TP_DEFAULTS(...) \
	typeof(tp_settings_data) tp_defaults TP_DESCRIBED("defaults") = { __VA_ARGS__ }

#undef TP_RANGE
#define TP_RANGE(field, least, most)                                                        \
	const __int128 tp_range_##field[2] TP_DESCRIBED("range." #field) = { least, most }; \
	_Static_assert(sizeof(tp_settings_data.field) && (least) <= (most), "the range is empty")

#undef TP_DESCRIBE
#define TP_DESCRIBE(kind, name, key_type, value_type, size) \
	const struct {                                      \
		u64 entries;                                \
		key_type key;                               \
		value_type value;                           \
	} tp_described_##name TP_DESCRIBED(#kind "." #name) = { .entries = size };

#include TP_AUTHOR

#ifdef TP_REWRITES
const bool tp_rewrites TP_DESCRIBED("rewrites") = true;
#endif
