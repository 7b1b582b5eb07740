/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * A hash table that XDP, the workers and the control code read and write at once.
 *
 * Records have one or two keys, and an index points at them from each. A reader never waits: it
 * copies a record, and checks that the generation is as it was before. A writer owns a record
 * while it is busy, writes it and its index entries, and publishes all of them with one store.
 *
 * Nothing sweeps the table: an expired record is invisible, and some insert of table_insert.h
 * reuses it.
 */
#pragma once

#include "function.h"
#include "table_layout.h"

#define TP_BUSY (1ull << 42)
#define TP_GENERATION (1ull << 43)

/* Always a constant, so these calls are inlined. */
struct tp_table {
	struct tp_table_head *(*head)(struct tp_ctx *ctx, u32 zero);
	struct tp_bucket *(*bucket)(struct tp_ctx *ctx, u32 index);
	struct tp_record *(*record)(struct tp_ctx *ctx, u32 index);
	struct tp_flow (*key)(const struct tp_record *record, u32 side);
	u32 sides;
	/* In place of `key`, for keys that lie partly outside their records. */
	struct tp_flow (*key_in)(struct tp_ctx *ctx, const struct tp_table *table,
				 const struct tp_record *record, u32 side);
	/* Optional: tp_table_find_rival() out of line. An insert has four such searches, and in line
	 * Linux 6.1 may verify each again for every way through those before. */
	int (*find_rival)(struct tp_ctx *ctx, u64 side);
};

#define TP_TABLE_ARRAYS(name)                        \
	TP_ARRAY(name##_head, struct tp_table_head); \
	TP_ARRAY(name##_index, struct tp_bucket);    \
	TP_ARRAY(name##_records, struct tp_record)
/* clang-format off */
#define TP_TABLE_WITH(name, sides, key, key_in, find_rival) \
	{ name##_head_at, name##_index_at, name##_records_at, key, sides, key_in, find_rival }
#define TP_TABLE_IN(name, sides, key, key_in) TP_TABLE_WITH(name, sides, key, key_in, NULL)
/* clang-format on */

/* `key(record, side)` gives a record's key, for each `side` below `sides`, which is 1 or 2. */
#define TP_TABLE(name, sides, key) \
	TP_TABLE_ARRAYS(name);     \
	static const struct tp_table name = TP_TABLE_IN(name, sides, key, NULL)

tp_inline struct tp_flow tp_table_key(struct tp_ctx *ctx, const struct tp_table *table,
				      const struct tp_record *record, u32 side)
{
	return table->key ? table->key(record, side) : table->key_in(ctx, table, record, side);
}

/* A plain record is one key, then two words of value. A plugin's may run on into further lines. */
#define TP_PLAIN_VALUE 5

tp_inline struct tp_flow tp_plain_key(const struct tp_record *record, u32 side)
{
	const u64 *word = record->word;

	return (struct tp_flow){ { { word[0], word[1] } }, { { word[2], word[3] } }, { word[4] } };
}

tp_inline void tp_plain_set_key(struct tp_record *record, const struct tp_flow *key)
{
	__builtin_memcpy(record->word, key, sizeof(*key));
}

tp_inline u64 *tp_plain_value(struct tp_record *record)
{
	return (u64 *)record + 1 + TP_PLAIN_VALUE;
}

tp_inline u64 tp_control(u32 kind, u32 state, u32 expiry)
{
	return (u64)kind << 32 | state << 28 | (expiry & TP_FOREVER);
}

tp_inline u32 tp_control_expiry(u64 control)
{
	return control & TP_FOREVER;
}

tp_inline u32 tp_control_state(u64 control)
{
	return (u32)control >> 28;
}

tp_inline u32 tp_control_kind(u64 control)
{
	return (control >> 32) & 0x3ff;
}

/* Whether two control words belong to one life of a record. */
tp_inline bool tp_control_same(u64 a, u64 b)
{
	return !((a ^ b) >> 32);
}

tp_inline u64 tp_control_generation(u64 control)
{
	return control & ~(TP_GENERATION - 1);
}

/* In the place of a record's number and side. It lies beyond every table. */
#define TP_NO_ENTRY (~0u)

/* Where a key belongs in the index. */
struct tp_place {
	u32 bucket;
	u32 tag;
	u32 first; /* the slot to try first */
	u32 tag_mask;
};

tp_inline void tp_table_place(struct tp_ctx *ctx, const struct tp_table *table,
			      const struct tp_flow *key, struct tp_place *place)
{
	const struct tp_table_head *head = table->head(ctx, 0);
	u64 hash;

	if (tp_unlikely(!head)) {
		*place = (struct tp_place){ .bucket = ~0u };
		return;
	}
	hash = tp_hash_flow(&head->seed, key);
	place->bucket = tp_hash_range(hash, head->buckets);
	place->tag = ((u32)hash | 1u << 31) & head->tag_mask;
	place->first = (hash & 0xff) * TP_BUCKET_SLOTS >> 8;
	place->tag_mask = head->tag_mask;
}

/* The `step`th slot on a key's way round its bucket. */
tp_inline u32 *tp_bucket_slot(struct tp_bucket *bucket, const struct tp_place *place, u32 step)
{
	/* This visits the lock too. It matches no tag, as only tags have the top bit set. */
	u64 at = place->first ^ step;

	tp_opaque(at);
	return (u32 *)bucket + (at & TP_BUCKET_SLOTS);
}

/* False if no slot has the key's tag, which settles nearly every miss with one branch. */
tp_inline bool tp_bucket_may_hold(struct tp_bucket *bucket, const struct tp_place *place)
{
	const u64 both = 0x100000001, tags = place->tag * both, masks = place->tag_mask * both;
	const u64 *pair = (const u64 *)bucket;
	u64 borrows = 0;

	if (!((tp_load(tp_bucket_slot(bucket, place, 0)) ^ place->tag) & place->tag_mask))
		return true;
		/* Two slots at a time: taking one away sets a half's top bit only if the half is zero. */
#pragma unroll
	for (u32 i = 0; i < sizeof(*bucket) / sizeof(*pair); i++) {
		u64 differences = (tp_load(&pair[i]) ^ tags) & masks;

		borrows |= (differences - both) & ~differences;
	}
	return borrows & both << 31;
}

/* Copies a record unless a writer has it, or takes it meanwhile. */
tp_inline bool tp_record_copy(struct tp_record *record, struct tp_record *copy)
{
	u64 control = tp_load_ordered(&record->control);

	copy->control = control;
#pragma unroll
	for (u32 i = 0; i < TP_RECORD_WORDS; i++)
		copy->word[i] = tp_load(&record->word[i]);
	return !(control & TP_BUSY) && tp_control_same(control, tp_load_ordered(&record->control));
}

/*
 * Finds the one record that has this key and is alive at `now`. A dead one does not end the search:
 * a record that was freed after its slot was read still has its key, and so may its successor.
 */
tp_inline bool tp_table_get(struct tp_ctx *ctx, const struct tp_table *table,
			    const struct tp_flow *key, const struct tp_place *place, u32 now,
			    struct tp_hit *hit)
{
	struct tp_bucket *bucket = table->bucket(ctx, place->bucket);

	if (tp_unlikely(!bucket))
		return false;
#pragma nounroll
	for (u32 step = 0; step <= TP_BUCKET_SLOTS; step++) {
		u32 entry = tp_load(tp_bucket_slot(bucket, place, step)) ^ place->tag;
		struct tp_record *record;
		struct tp_flow found;

		if (entry & place->tag_mask)
			continue;
		hit->index = entry >> 1;
		hit->side = entry & 1;
		record = table->record(ctx, entry >> 1);
		if (!record || !tp_record_copy(record, &hit->record))
			continue;
		found = tp_table_key(ctx, table, &hit->record, hit->side);
		if (tp_likely(tp_flow_equal(&found, key) &&
			      tp_control_expiry(hit->record.control) > now))
			return true;
	}
	return false;
}

/* Finds the one record that has this key, alive or expired. */
tp_inline bool tp_table_find(struct tp_ctx *ctx, const struct tp_table *table,
			     const struct tp_flow *key, const struct tp_place *place,
			     struct tp_hit *hit)
{
	return tp_table_get(ctx, table, key, place, 0, hit);
}

/* A quick test for a function that expects many misses, before it so much as reads the clock. */
tp_inline bool tp_table_may_hold(struct tp_ctx *ctx, const struct tp_table *table,
				 const struct tp_place *place)
{
	struct tp_bucket *bucket = table->bucket(ctx, place->bucket);

	return bucket && tp_bucket_may_hold(bucket, place);
}

/* For a function's `find`. */
tp_inline void tp_table_prefetch_bucket(struct tp_ctx *ctx, const struct tp_table *table,
					const struct tp_place *place)
{
	if (TP_PREFETCHES)
		tp_prefetch(table->bucket(ctx, place->bucket));
}

/*
 * Fetches the record that a key is likely to have, and has its next search begin at that slot. In a
 * half-full bucket a search that branches is mispredicted often, so this looks at all slots at once.
 * Gives the record's number and side, or TP_NO_ENTRY.
 */
tp_inline u32 tp_table_aim(struct tp_ctx *ctx, const struct tp_table *table, struct tp_place *place)
{
	typedef u32 four __attribute__((vector_size(16), aligned(4), may_alias));
	struct tp_bucket *bucket = table->bucket(ctx, place->bucket);
	four numbers = { 0, 1, 2, 3 }, matches = {};
	u32 entry;

	if (!bucket)
		return TP_NO_ENTRY;
#pragma unroll
	for (u32 i = 0; i < sizeof(*bucket) / sizeof(four); i++, numbers += 4)
		matches |= (four)((((four *)bucket)[i] & place->tag_mask) == place->tag) & numbers;
	/* Two matches make this a bad guess, which costs only time. */
	place->first = matches[0] | matches[1] | matches[2] | matches[3];
	entry = tp_load(tp_bucket_slot(bucket, place, 0)) ^ place->tag;
	if (entry & place->tag_mask)
		return TP_NO_ENTRY;
	tp_prefetch(table->record(ctx, entry >> 1));
	return entry;
}

/* For a function's `ahead`, once the bucket is there. Gives the record that it fetches, if any. */
tp_inline struct tp_record *tp_table_prefetch_record(struct tp_ctx *ctx,
						     const struct tp_table *table,
						     const struct tp_place *place)
{
	struct tp_place aimed = *place;

	return table->record(ctx, tp_table_aim(ctx, table, &aimed) >> 1);
}

/*
 * Sets the state and expiry of a record that was hit, writing only if they change. False if
 * another CPU changed them first: `hit` then has theirs, and the caller may try again.
 */
tp_inline bool tp_table_touch(struct tp_ctx *ctx, const struct tp_table *table, struct tp_hit *hit,
			      u32 state, u32 expiry)
{
	u64 old = hit->record.control, new = old >> 32 << 32 | tp_control(0, state, expiry), seen;
	struct tp_record *record;

	if (tp_likely(new == old))
		return true;
	record = table->record(ctx, hit->index);
	if (!record)
		return true;
	seen = tp_cas(&record->control, old, new);
	if (seen == old || !tp_control_same(seen, old))
		return true;
	hit->record.control = seen;
	return false;
}

/* Replaces the slot that holds `old`, or for zero an empty one. The lock is not a slot. */
tp_inline bool tp_bucket_replace(struct tp_bucket *bucket, const struct tp_place *place, u32 old,
				 u32 new)
{
#pragma nounroll
	for (u32 step = 0; step <= TP_BUCKET_SLOTS; step++) {
		u32 *slot = tp_bucket_slot(bucket, place, step);

		if ((place->first ^ step) != TP_BUCKET_SLOTS && tp_load(slot) == old &&
		    tp_cas(slot, old, new) == old)
			return true;
	}
	return false;
}

/* Takes one of a record's index entries away. It names the record, so no lock is needed. */
tp_inline bool tp_table_unlink_side(struct tp_ctx *ctx, const struct tp_table *table,
				    const struct tp_record *contents, u32 index, u32 side)
{
	struct tp_flow key = tp_table_key(ctx, table, contents, side);
	struct tp_bucket *bucket;
	struct tp_place place;

	tp_table_place(ctx, table, &key, &place);
	bucket = table->bucket(ctx, place.bucket);
	return bucket && tp_bucket_replace(bucket, &place, place.tag | index << 1 | side, 0);
}

tp_inline void tp_table_unlink(struct tp_ctx *ctx, const struct tp_table *table,
			       const struct tp_record *contents, u32 index)
{
#pragma unroll 2
	for (u32 side = 0; side < table->sides; side++)
		tp_table_unlink_side(ctx, table, contents, index, side);
}

/* Makes a record busy and unlinks it, if its control word is still that of `victim`. */
tp_inline struct tp_record *tp_table_take(struct tp_ctx *ctx, const struct tp_table *table,
					  struct tp_hit *victim)
{
	struct tp_record *record = table->record(ctx, victim->index);
	u64 old = victim->record.control;
	u64 busy = (tp_control_generation(old) + TP_GENERATION) | TP_BUSY | tp_owner(ctx);

	if (!record || old & TP_BUSY || tp_cas(&record->control, old, busy) != old)
		return NULL;
	if (tp_control_expiry(old)) {
		__builtin_memcpy(victim->record.word, record->word, sizeof(record->word));
		tp_table_unlink(ctx, table, &victim->record, victim->index);
	}
	return record;
}

/* Ends a writer's hold on a record. A control word of zero leaves it free. */
tp_inline void tp_record_release(struct tp_record *record, u64 control)
{
	tp_store_release(&record->control, tp_control_generation(record->control) | control);
}

/* Removes a record that was hit. False if it has changed since. */
tp_inline bool tp_table_remove(struct tp_ctx *ctx, const struct tp_table *table, struct tp_hit *hit)
{
	struct tp_record *record = tp_table_take(ctx, table, hit);

	if (record)
		tp_record_release(record, 0);
	return record;
}
