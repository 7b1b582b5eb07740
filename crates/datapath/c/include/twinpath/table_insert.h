/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Inserts into the table of table.h: picks a record, claims and fills it, and links it.
 *
 * Inserts lock the buckets of their keys, only against one another, so that keys stay unique. XDP
 * can interrupt the holder of a lock on its own CPU, so every wait is bounded.
 */
#pragma once

#include "table.h"

#define TP_LOCK_TRIES 256
/* An insert fails when this many records in a row are alive: one in 850 at 90% full. */
#define TP_CLAIM_TRIES 64
/* While the table is known to be full, it evicts the oldest of this many. */
#define TP_EVICT_TRIES 4

/* Picks a record for an insert: one never used, else an expired one, else an unassured one. */
tp_inline bool tp_table_pick(struct tp_ctx *ctx, const struct tp_table *table, u32 start, u32 now,
			     struct tp_hit *victim)
{
	struct tp_table_head *head = table->head(ctx, 0);
	u32 index;

	if (!head)
		return false;
	if (tp_load(&head->fresh) < head->records) {
		victim->index = tp_fetch_add(&head->fresh, 1);
		victim->record.control = 0;
		if (victim->index < head->records)
			return true;
	}
	index = (u64)start * head->records >> 32;
	victim->record.control = TP_BUSY | TP_FOREVER;
#pragma nounroll
	for (u32 i = 0; i < TP_CLAIM_TRIES; i++) {
		struct tp_record *record = table->record(ctx, index);
		u64 control = record ? tp_load(&record->control) : TP_BUSY;
		u32 expiry = tp_control_expiry(control);

		tp_barrier();
		if (!(control & TP_BUSY) &&
		    (expiry <= now || (!(tp_control_state(control) & TP_ASSURED) &&
				       expiry < tp_control_expiry(victim->record.control)))) {
			victim->record.control = control;
			victim->index = index;
			if (expiry <= now)
				return true;
		}
		/* Under a flood, looking on for a free record would cost every packet dear. */
		if (i >= TP_EVICT_TRIES - 1 && !(victim->record.control & TP_BUSY) &&
		    tp_load(&head->full_until) > now)
			return true;
		index += head->stride;
		if (index >= head->records)
			index -= head->records;
	}
	tp_store(&head->full_until, now + 2);
	return !(victim->record.control & TP_BUSY);
}

tp_inline bool tp_bucket_lock(struct tp_ctx *ctx, struct tp_bucket *bucket)
{
#pragma nounroll
	for (u32 i = 0; i < TP_LOCK_TRIES; i++)
		if (!tp_cas(&bucket->lock, 0, tp_owner(ctx)))
			return true;
	return false;
}

/* Room for an insert to work in. A function keeps it in its scratch. */
struct tp_insert {
	struct tp_record draft; /* the caller fills this, with tp_control() for its control word */
	struct tp_hit other;
	struct tp_flow key[2];
	struct tp_place place[2];
	u32 index;
	u32 now; /* and this */
};

/* Finds the record that has one of the draft's keys, into `other`. Call it from TP_COLD. */
tp_inline bool tp_table_find_rival(struct tp_ctx *ctx, const struct tp_table *table,
				   struct tp_insert *work, u32 side)
{
	const struct tp_flow *key = &work->key[side];
	const struct tp_place *place = &work->place[side];
	struct tp_hit *rival = &work->other;

	/* Or the compiler keeps the address of each of their words on the stack. */
	tp_opaque(key);
	tp_opaque(place);
	tp_opaque(rival);
	return tp_table_may_hold(ctx, table, place) && tp_table_find(ctx, table, key, place, rival);
}

tp_inline bool tp_table_has_rival(struct tp_ctx *ctx, const struct tp_table *table,
				  struct tp_insert *work, u32 side)
{
	if (table->find_rival)
		return table->find_rival(ctx, side);
	return tp_table_find(ctx, table, &work->key[side], &work->place[side], &work->other);
}

/* Under the lock: whether the key is free, after removing an expired record that has it. */
tp_inline bool tp_table_vacate(struct tp_ctx *ctx, const struct tp_table *table,
			       struct tp_insert *work, u32 side)
{
	if (!tp_table_has_rival(ctx, table, work, side))
		return true;
	if (tp_control_expiry(work->other.record.control) > work->now)
		return false;
	/* If that fails, another insert took the record, or a CPU slot with an older clock renewed it. */
	return tp_table_remove(ctx, table, &work->other) ||
	       !tp_table_has_rival(ctx, table, work, side);
}

tp_inline enum tp_insert_result tp_table_link(struct tp_ctx *ctx, const struct tp_table *table,
					      struct tp_insert *work)
{
#pragma unroll 2
	for (u32 side = 0; side < table->sides; side++)
		if (!tp_table_vacate(ctx, table, work, side))
			return side ? TP_CLASH : TP_EXISTS;
#pragma unroll 2
	for (u32 side = 0; side < table->sides; side++) {
		const struct tp_place *place = &work->place[side];
		struct tp_bucket *bucket = table->bucket(ctx, place->bucket);

		/* The index is sized so that this fails less than once in ten million. */
		if (!bucket ||
		    !tp_bucket_replace(bucket, place, 0, place->tag | work->index << 1 | side)) {
			tp_table_unlink(ctx, table, &work->draft, work->index);
			return TP_FULL;
		}
	}
	return TP_INSERTED;
}

/* Takes the record that was picked, and fills it. NULL if another CPU was quicker. */
tp_inline struct tp_record *tp_table_claim(struct tp_ctx *ctx, const struct tp_table *table,
					   struct tp_insert *work)
{
	struct tp_table_head *head = table->head(ctx, 0);
	struct tp_record *record = tp_table_take(ctx, table, &work->other);

	if (!record)
		return NULL;
	if (head && tp_control_expiry(work->other.record.control) > work->now)
		tp_add(&head->evicted, 1);
	work->index = work->other.index;
#pragma unroll
	for (u32 i = 0; i < TP_RECORD_WORDS; i++)
		tp_store(&record->word[i], work->draft.word[i]);
	return record;
}

tp_inline void tp_table_place_draft(struct tp_ctx *ctx, const struct tp_table *table,
				    struct tp_insert *work)
{
#pragma unroll 2
	for (u32 side = 0; side < table->sides; side++) {
		work->key[side] = tp_table_key(ctx, table, &work->draft, side);
		tp_table_place(ctx, table, &work->key[side], &work->place[side]);
	}
}

/* Inserts a draft that has been placed, and that fills the claimed `record`. */
tp_inline enum tp_insert_result tp_table_put(struct tp_ctx *ctx, const struct tp_table *table,
					     struct tp_insert *work, struct tp_record *record)
{
	enum tp_insert_result result = TP_CONTENDED;
	struct tp_bucket *low, *high;
	u32 a, b;

	if (!record)
		return TP_CONTENDED;
	a = work->place[0].bucket;
	b = work->place[table->sides - 1].bucket;
	low = table->bucket(ctx, a < b ? a : b);
	high = table->bucket(ctx, a < b ? b : a);
	if (!low || !high || !tp_bucket_lock(ctx, low)) {
		tp_record_release(record, 0);
		return TP_CONTENDED;
	}
	if (a == b || tp_bucket_lock(ctx, high)) {
		result = tp_table_link(ctx, table, work);
		tp_record_release(record, result == TP_INSERTED ? work->draft.control : 0);
		if (a != b)
			tp_store_release(&high->lock, 0);
	} else {
		tp_record_release(record, 0);
	}
	tp_store_release(&low->lock, 0);
	return result;
}

tp_inline void tp_copy_words(u64 *to, const u64 *from, u32 words)
{
	for (u32 i = 0; i < words; i++)
		tp_store(&to[i], tp_load(&from[i]));
}

/* As tp_table_insert(). A plain record gets `words` of `value` before any reader can find it. */
tp_inline enum tp_insert_result tp_table_insert_with(struct tp_ctx *ctx,
						     const struct tp_table *table,
						     struct tp_insert *work, const u64 *value,
						     u32 words)
{
	struct tp_record *record;
	u32 start;

	tp_table_place_draft(ctx, table, work);
	/* The time makes a key that is refused look elsewhere when it comes again. */
	start = (work->place[0].bucket + work->place[0].tag + work->now) * 0x9e3779b1;
	/* Before locking, as it may miss the cache many times. */
	if (!tp_table_pick(ctx, table, start, work->now, &work->other))
		return TP_FULL;
	tp_barrier();
	record = tp_table_claim(ctx, table, work);
	if (words && record)
		tp_copy_words(tp_plain_value(record), value, words);
	return tp_table_put(ctx, table, work, record);
}

/* Inserts `work->draft` under all of its keys, or under none. Call it from TP_COLD. */
tp_inline enum tp_insert_result tp_table_insert(struct tp_ctx *ctx, const struct tp_table *table,
						struct tp_insert *work)
{
	return tp_table_insert_with(ctx, table, work, NULL, 0);
}
