/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Tables and arrays that are declared in C alone. Twinpath allocates them, keeps them through
 * reloads, and `twinpath table` reads and writes them by the names and types of their fields.
 *
 * TP_SHARED_TABLE(name, key type, value type, entries)
 *   name_get(ctx, &key, &value)           copies the value; false, and zeroes, if there is none
 *   name_renew(ctx, &key, seconds)        the value in place, or NULL; it now lives that long at least
 *   name_hold(ctx, &key, seconds)         likewise, but adds an entry of zeroes; NULL if there is no room
 *   name_put(ctx, &key, &value, seconds)  adds an entry, or overwrites one word by word
 *   name_delete(ctx, &key)                false if there was no such entry
 *   name_prefetch(ctx, &key, step)        for `ahead`: step 0, and in the next round step 1
 *
 * TP_SHARED_ARRAY(name, element type, entries or TP_PER_LANE)
 *   name_at(ctx, index)                   the element in place, or NULL beyond the end
 *
 * Other CPU slots use a value that is in place at the same time: change it with tp_add or tp_cas.
 */
#pragma once

#include "table_insert.h"

#define TP_PER_LANE 0

#define TP_DESCRIBE(kind, name, key_type, value_type, size)

/* The end of the scratch is for a table's work: an insert, and a value on its way in or out. */
#undef TP_SCRATCH_BYTES
#define TP_SCRATCH_BYTES 128
_Static_assert(TP_SCRATCH_BYTES + sizeof(struct tp_insert) + TP_MAX_VALUE_BYTES <=
		       TP_SCRATCH_WORDS * 8,
	       "");

#define TP_SHARED_TRIES 3
#define TP_SHARED_FULL (-1)
#define TP_SHARED_CONTENDED (-2)

/* Of a record whose value has so many bytes. */
#define TP_VALUE_WORDS(bytes) (((bytes) + 7) / 8)
#define TP_RECORD_LINES(bytes) ((1 + TP_PLAIN_VALUE + TP_VALUE_WORDS(bytes) + 7) / 8)

tp_inline struct tp_insert *tp_shared_work(struct tp_ctx *ctx)
{
	return (struct tp_insert *)&ctx->packet->scratch[TP_SCRATCH_BYTES / 8];
}

tp_inline u64 *tp_shared_staged(struct tp_ctx *ctx)
{
	return (u64 *)(tp_shared_work(ctx) + 1);
}

tp_inline bool tp_shared_find(struct tp_ctx *ctx, const struct tp_table *table,
			      const struct tp_flow *key, u32 now, struct tp_hit *hit)
{
	struct tp_place place;

	tp_table_place(ctx, table, key, &place);
	return tp_table_get(ctx, table, key, &place, now, hit);
}

/* Gives a copy of the value, or NULL. `hit` has only the record's first line. */
tp_inline const u64 *tp_shared_get(struct tp_ctx *ctx, const struct tp_table *table,
				   const struct tp_flow *key, u32 bytes, struct tp_hit *hit)
{
	struct tp_record *record;

	if (!tp_shared_find(ctx, table, key, tp_now_seconds(ctx), hit))
		return NULL;
	if (TP_RECORD_LINES(bytes) == 1)
		return tp_plain_value(&hit->record);
	record = table->record(ctx, hit->index);
	if (!record)
		return NULL;
	tp_copy_words(tp_shared_staged(ctx), tp_plain_value(record), TP_VALUE_WORDS(bytes));
	/* The entry may have gone meanwhile, and another have taken its record. */
	if (!tp_control_same(hit->record.control, tp_load_ordered(&record->control)))
		return NULL;
	return tp_shared_staged(ctx);
}

/* The present second is partly over, so it does not count. */
tp_inline u32 tp_shared_expiry(u32 now, u32 seconds)
{
	u64 expiry = (u64)now + seconds + 1;

	return expiry < TP_FOREVER ? expiry : TP_FOREVER;
}

/* No insert takes a record that is alive, so once it is renewed its value may be used in place. */
tp_inline u64 *tp_shared_renew(struct tp_ctx *ctx, const struct tp_table *table,
			       const struct tp_flow *key, u32 now, u32 seconds)
{
	u32 expiry = tp_shared_expiry(now, seconds);
	struct tp_record *record;
	struct tp_hit hit;
	u64 old;

	if (!tp_shared_find(ctx, table, key, now, &hit))
		return NULL;
	record = table->record(ctx, hit.index);
	if (!record)
		return NULL;
	old = hit.record.control;
	/* If another CPU was quicker to renew it, that will do. */
	if (tp_unlikely(tp_control_expiry(old) < expiry) &&
	    !tp_control_same(old, tp_cas(&record->control, old, (old & ~(u64)TP_FOREVER) | expiry)))
		return NULL;
	return tp_plain_value(record);
}

/* Gives the number of the record that has the draft's key now, whichever CPU slot put it there. */
tp_inline int tp_shared_insert(struct tp_ctx *ctx, const struct tp_table *table, u32 bytes)
{
	struct tp_insert *work = tp_shared_work(ctx);

	switch (tp_table_insert_with(ctx, table, work, tp_shared_staged(ctx),
				     TP_VALUE_WORDS(bytes))) {
	case TP_INSERTED:
		return work->index;
	case TP_EXISTS:
		return work->other.index;
	case TP_CONTENDED:
		return TP_SHARED_CONTENDED;
	default:
		return TP_SHARED_FULL;
	}
}

/* A new entry gets the staged value, after so many bytes of that have been made `zeroes`. */
tp_inline u64 *tp_shared_hold(struct tp_ctx *ctx, const struct tp_table *table,
			      int (*insert)(struct tp_ctx *ctx, u64 unused),
			      const struct tp_flow *key, u32 zeroes, u32 seconds)
{
	u32 now = tp_now_seconds(ctx);
	u64 *value = tp_shared_renew(ctx, table, key, now, seconds);
	struct tp_insert *work = tp_shared_work(ctx);
	int index = TP_SHARED_CONTENDED;
	struct tp_record *record;

	if (tp_likely(value))
		return value;
	tp_plain_set_key(&work->draft, key);
	for (u32 i = 0; i < TP_VALUE_WORDS(zeroes); i++)
		tp_store(&tp_shared_staged(ctx)[i], 0);
	work->draft.control = tp_control(0, TP_ASSURED, tp_shared_expiry(now, seconds));
	work->now = now;
	for (u32 i = 0; i < TP_SHARED_TRIES && index == TP_SHARED_CONTENDED; i++)
		index = insert(ctx, 0);
	record = table->record(ctx, index);
	return record ? tp_plain_value(record) : NULL;
}

/* Puts the staged value. */
tp_inline bool tp_shared_put(struct tp_ctx *ctx, const struct tp_table *table,
			     int (*insert)(struct tp_ctx *ctx, u64 unused),
			     const struct tp_flow *key, u32 bytes, u32 seconds)
{
	u64 *value = tp_shared_hold(ctx, table, insert, key, 0, seconds);

	if (value)
		tp_copy_words(value, tp_shared_staged(ctx), TP_VALUE_WORDS(bytes));
	return value;
}

tp_inline int tp_shared_delete(struct tp_ctx *ctx, const struct tp_table *table)
{
	struct tp_insert *work = tp_shared_work(ctx);

	if (!tp_shared_find(ctx, table, &work->key[0], tp_now_seconds(ctx), &work->other))
		return false;
	return tp_table_remove(ctx, table, &work->other) ? true : TP_SHARED_CONTENDED;
}

tp_inline void tp_shared_prefetch(struct tp_ctx *ctx, const struct tp_table *table,
				  const struct tp_flow *key, u32 bytes, u32 step)
{
	struct tp_record *record;
	struct tp_place place;

	if (!TP_PREFETCHES)
		return;
	tp_table_place(ctx, table, key, &place);
	if (!step)
		return tp_table_prefetch_bucket(ctx, table, &place);
	record = tp_table_prefetch_record(ctx, table, &place);
	for (u32 line = 1; record && line < TP_RECORD_LINES(bytes); line++)
		tp_prefetch(record + line);
}

/* The bytes at `from`, and zeroes after them, as a `type`. */
#define TP_WIDEN(type, from)                                     \
	({                                                       \
		type wide_ = { 0 };                              \
		__builtin_memcpy(&wide_, from, sizeof(*(from))); \
		wide_;                                           \
	})

#define TP_SHARED_TABLE(name, key_type, value_type, entries)                                       \
	_Static_assert(sizeof(key_type) <= 40, "a key has room for 37 bytes of fields");           \
	_Static_assert(sizeof(value_type) <= TP_MAX_VALUE_BYTES,                                   \
		       "a value has 128 bytes at most: keep more in an array");                    \
	TP_DESCRIBE(table, name, key_type, value_type, entries)                                    \
	struct tp_shared_lines_##name {                                                            \
		struct tp_record line[TP_RECORD_LINES(sizeof(value_type))];                        \
	};                                                                                         \
	TP_ARRAY(name##_head, struct tp_table_head);                                               \
	TP_ARRAY(name##_index, struct tp_bucket);                                                  \
	TP_ARRAY(name##_records, struct tp_shared_lines_##name);                                   \
	tp_inline struct tp_record *tp_shared_record_##name(struct tp_ctx *ctx, u32 index)         \
	{                                                                                          \
		return (struct tp_record *)name##_records_at(ctx, index);                          \
	}                                                                                          \
	static const struct tp_table name = { name##_head_at, name##_index_at,                     \
					      tp_shared_record_##name, tp_plain_key, .sides = 1 }; \
	tp_inline int name##_insert_body(struct tp_ctx *ctx, u64 unused)                           \
	{                                                                                          \
		return tp_shared_insert(ctx, &name, sizeof(value_type));                           \
	}                                                                                          \
	TP_COLD(name##_insert, name##_insert_body);                                                \
	tp_inline int name##_remove_body(struct tp_ctx *ctx, u64 unused)                           \
	{                                                                                          \
		return tp_shared_delete(ctx, &name);                                               \
	}                                                                                          \
	TP_COLD(name##_remove, name##_remove_body);                                                \
	tp_inline bool name##_get(struct tp_ctx *ctx, const key_type *key, value_type *value)      \
	{                                                                                          \
		struct tp_flow wide = TP_WIDEN(struct tp_flow, key);                               \
		struct tp_hit hit;                                                                 \
		const u64 *copy = tp_shared_get(ctx, &name, &wide, sizeof(*value), &hit);          \
		if (!copy) {                                                                       \
			__builtin_memset(value, 0, sizeof(*value));                                \
			return false;                                                              \
		}                                                                                  \
		__builtin_memcpy(value, copy, sizeof(*value));                                     \
		return true;                                                                       \
	}                                                                                          \
	tp_inline value_type *name##_renew(struct tp_ctx *ctx, const key_type *key, u32 seconds)   \
	{                                                                                          \
		struct tp_flow wide = TP_WIDEN(struct tp_flow, key);                               \
		return (void *)tp_shared_renew(ctx, &name, &wide, tp_now_seconds(ctx), seconds);   \
	}                                                                                          \
	tp_inline value_type *name##_hold(struct tp_ctx *ctx, const key_type *key, u32 seconds)    \
	{                                                                                          \
		struct tp_flow wide = TP_WIDEN(struct tp_flow, key);                               \
		return (void *)tp_shared_hold(ctx, &name, name##_insert, &wide,                    \
					      sizeof(value_type), seconds);                        \
	}                                                                                          \
	tp_inline bool name##_put(struct tp_ctx *ctx, const key_type *key,                         \
				  const value_type *value, u32 seconds)                            \
	{                                                                                          \
		struct tp_flow wide = TP_WIDEN(struct tp_flow, key);                               \
		__builtin_memcpy(tp_shared_staged(ctx), value, sizeof(*value));                    \
		return tp_shared_put(ctx, &name, name##_insert, &wide, sizeof(*value), seconds);   \
	}                                                                                          \
	tp_inline bool name##_delete(struct tp_ctx *ctx, const key_type *key)                      \
	{                                                                                          \
		int result = TP_SHARED_CONTENDED;                                                  \
		tp_shared_work(ctx)->key[0] = TP_WIDEN(struct tp_flow, key);                       \
		for (u32 i = 0; i < TP_SHARED_TRIES && result == TP_SHARED_CONTENDED; i++)         \
			result = name##_remove(ctx, 0);                                            \
		return result == true;                                                             \
	}                                                                                          \
	tp_inline void name##_prefetch(struct tp_ctx *ctx, const key_type *key, u32 step)          \
	{                                                                                          \
		struct tp_flow wide = TP_WIDEN(struct tp_flow, key);                               \
		tp_shared_prefetch(ctx, &name, &wide, sizeof(value_type), step);                   \
	}                                                                                          \
	_Static_assert((entries) >= 1 && (entries) <= 1 << 24, "a table has 1 to 16777216 entries")

#define TP_SHARED_ARRAY(name, element, entries)                \
	TP_DESCRIBE(array, name, u32, element, entries)        \
	TP_ARRAY(name, element);                               \
	_Static_assert((entries) >= 0 && (entries) <= 1 << 24, \
		       "an array has up to 16777216 elements")
