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
 * Other lanes use a value that is in place at the same time: change it with tp_add or tp_cas.
 */
#pragma once

#include "table.h"

#define TP_PER_LANE 0

#define TP_DESCRIBE(kind, name, key_type, value_type, size)

/* An insert works at the end of the scratch. */
#undef TP_SCRATCH_BYTES
#define TP_SCRATCH_BYTES 128
_Static_assert(TP_SCRATCH_BYTES + sizeof(struct tp_insert) <= TP_SCRATCH_WORDS * 8, "");

#define TP_SHARED_TRIES 3
#define TP_SHARED_FULL (-1)
#define TP_SHARED_CONTENDED (-2)

struct tp_shared_value {
	u64 word[2];
};

tp_inline struct tp_insert *tp_shared_work(struct tp_ctx *ctx)
{
	return (struct tp_insert *)&ctx->packet->scratch[TP_SCRATCH_BYTES / 8];
}

tp_inline bool tp_shared_find(struct tp_ctx *ctx, const struct tp_table *table,
			      const struct tp_flow *key, u32 now, struct tp_hit *hit)
{
	struct tp_place place;

	tp_table_place(ctx, table, key, &place);
	return tp_table_get(ctx, table, key, &place, now, hit);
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
	/* If another lane was quicker to renew it, that will do. */
	if (tp_unlikely(tp_control_expiry(old) < expiry) &&
	    !tp_control_same(old, tp_cas(&record->control, old, (old & ~(u64)TP_FOREVER) | expiry)))
		return NULL;
	return &record->word[TP_PLAIN_VALUE];
}

/* Gives the number of the record that has the draft's key now, whichever lane put it there. */
tp_inline int tp_shared_insert(struct tp_ctx *ctx, const struct tp_table *table)
{
	struct tp_insert *work = tp_shared_work(ctx);

	switch (tp_table_insert(ctx, table, work)) {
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

tp_inline u64 *tp_shared_hold(struct tp_ctx *ctx, const struct tp_table *table,
			      int (*insert)(struct tp_ctx *ctx, u64 unused),
			      const struct tp_flow *key, struct tp_shared_value first, u32 seconds)
{
	u32 now = tp_now_seconds(ctx);
	u64 *value = tp_shared_renew(ctx, table, key, now, seconds);
	struct tp_insert *work = tp_shared_work(ctx);
	int index = TP_SHARED_CONTENDED;
	struct tp_record *record;

	if (tp_likely(value))
		return value;
	tp_plain_set_key(&work->draft, key);
	work->draft.word[TP_PLAIN_VALUE] = first.word[0];
	work->draft.word[TP_PLAIN_VALUE + 1] = first.word[1];
	work->draft.control = tp_control(0, TP_FIRM, tp_shared_expiry(now, seconds));
	work->now = now;
	for (u32 i = 0; i < TP_SHARED_TRIES && index == TP_SHARED_CONTENDED; i++)
		index = insert(ctx, 0);
	record = table->record(ctx, index);
	return record ? &record->word[TP_PLAIN_VALUE] : NULL;
}

tp_inline bool tp_shared_put(struct tp_ctx *ctx, const struct tp_table *table,
			     int (*insert)(struct tp_ctx *ctx, u64 unused),
			     const struct tp_flow *key, struct tp_shared_value value, u32 seconds)
{
	u64 *word = tp_shared_hold(ctx, table, insert, key, value, seconds);

	if (!word)
		return false;
	tp_store(&word[0], value.word[0]);
	tp_store(&word[1], value.word[1]);
	return true;
}

tp_inline int tp_shared_delete(struct tp_ctx *ctx, const struct tp_table *table)
{
	struct tp_insert *work = tp_shared_work(ctx);

	if (!tp_shared_find(ctx, table, &work->key[0], tp_now_seconds(ctx), &work->other))
		return false;
	return tp_table_remove(ctx, table, &work->other) ? true : TP_SHARED_CONTENDED;
}

tp_inline void tp_shared_prefetch(struct tp_ctx *ctx, const struct tp_table *table,
				  const struct tp_flow *key, u32 step)
{
	struct tp_place place;

	if (!TP_PREFETCHES)
		return;
	tp_table_place(ctx, table, key, &place);
	if (step)
		tp_table_prefetch_record(ctx, table, &place);
	else
		tp_table_prefetch_bucket(ctx, table, &place);
}

/* The bytes at `from`, and zeroes after them, as a `type`. */
#define TP_WIDEN(type, from)                                     \
	({                                                       \
		type wide_ = { 0 };                              \
		__builtin_memcpy(&wide_, from, sizeof(*(from))); \
		wide_;                                           \
	})

#define TP_SHARED_TABLE(name, key_type, value_type, entries)                                     \
	_Static_assert(sizeof(key_type) <= 40, "a key has room for 37 bytes of fields");         \
	_Static_assert(sizeof(value_type) <= 16,                                                 \
		       "a value has 16 bytes at most: keep more in an array");                   \
	TP_DESCRIBE(table, name, key_type, value_type, entries)                                  \
	TP_TABLE(name, 1, tp_plain_key);                                                         \
	tp_inline int name##_insert_body(struct tp_ctx *ctx, u64 unused)                         \
	{                                                                                        \
		return tp_shared_insert(ctx, &name);                                             \
	}                                                                                        \
	TP_COLD(name##_insert, name##_insert_body);                                              \
	tp_inline int name##_remove_body(struct tp_ctx *ctx, u64 unused)                         \
	{                                                                                        \
		return tp_shared_delete(ctx, &name);                                             \
	}                                                                                        \
	TP_COLD(name##_remove, name##_remove_body);                                              \
	tp_inline bool name##_get(struct tp_ctx *ctx, const key_type *key, value_type *value)    \
	{                                                                                        \
		struct tp_flow wide = TP_WIDEN(struct tp_flow, key);                             \
		struct tp_hit hit;                                                               \
		if (!tp_shared_find(ctx, &name, &wide, tp_now_seconds(ctx), &hit)) {             \
			__builtin_memset(value, 0, sizeof(*value));                              \
			return false;                                                            \
		}                                                                                \
		__builtin_memcpy(value, &hit.record.word[TP_PLAIN_VALUE], sizeof(*value));       \
		return true;                                                                     \
	}                                                                                        \
	tp_inline value_type *name##_renew(struct tp_ctx *ctx, const key_type *key, u32 seconds) \
	{                                                                                        \
		struct tp_flow wide = TP_WIDEN(struct tp_flow, key);                             \
		return (void *)tp_shared_renew(ctx, &name, &wide, tp_now_seconds(ctx), seconds); \
	}                                                                                        \
	tp_inline value_type *name##_hold(struct tp_ctx *ctx, const key_type *key, u32 seconds)  \
	{                                                                                        \
		struct tp_flow wide = TP_WIDEN(struct tp_flow, key);                             \
		struct tp_shared_value zero = { 0 };                                             \
		return (void *)tp_shared_hold(ctx, &name, name##_insert, &wide, zero, seconds);  \
	}                                                                                        \
	tp_inline bool name##_put(struct tp_ctx *ctx, const key_type *key,                       \
				  const value_type *value, u32 seconds)                          \
	{                                                                                        \
		struct tp_flow wide = TP_WIDEN(struct tp_flow, key);                             \
		return tp_shared_put(ctx, &name, name##_insert, &wide,                           \
				     TP_WIDEN(struct tp_shared_value, value), seconds);          \
	}                                                                                        \
	tp_inline bool name##_delete(struct tp_ctx *ctx, const key_type *key)                    \
	{                                                                                        \
		int result = TP_SHARED_CONTENDED;                                                \
		tp_shared_work(ctx)->key[0] = TP_WIDEN(struct tp_flow, key);                     \
		for (u32 i = 0; i < TP_SHARED_TRIES && result == TP_SHARED_CONTENDED; i++)       \
			result = name##_remove(ctx, 0);                                          \
		return result == true;                                                           \
	}                                                                                        \
	tp_inline void name##_prefetch(struct tp_ctx *ctx, const key_type *key, u32 step)        \
	{                                                                                        \
		struct tp_flow wide = TP_WIDEN(struct tp_flow, key);                             \
		tp_shared_prefetch(ctx, &name, &wide, step);                                     \
	}                                                                                        \
	_Static_assert((entries) >= 1 && (entries) <= 1 << 24, "a table has 1 to 16777216 entries")

#define TP_SHARED_ARRAY(name, element, entries)                \
	TP_DESCRIBE(array, name, u32, element, entries)        \
	TP_ARRAY(name, element);                               \
	_Static_assert((entries) >= 0 && (entries) <= 1 << 24, \
		       "an array has up to 16777216 elements")
