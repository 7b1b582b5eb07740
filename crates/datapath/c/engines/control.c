/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The control code's way into the tables: the code that packets run, behind plain calls. */
#include "../conntrack/session_record.h"
#include "entry.h"

TP_TABLE_ARRAYS(plain);

static struct tp_record *plain_record(struct tp_ctx *ctx, u32 index)
{
	const struct tp_table_handle *handle = (const void *)ctx->instance;
	struct tp_record *record = plain_records_at(ctx, index);

	return record ? record + index * handle->more_lines : NULL;
}

static const struct tp_table plain = { plain_head_at, plain_index_at, plain_record, tp_plain_key,
				       .sides = 1 };
static const struct tp_table sessions = TP_TABLE_IN(plain, 2, NULL, session_key);

struct access {
	struct tp_ctx ctx;
	const struct tp_table *table;
};

static struct access open_table(const struct tp_table_handle *handle)
{
	return (struct access){
		.ctx = { .instance = &handle->arrays, .owner = handle->owner },
		.table = handle->holds_sessions ? &sessions : &plain,
	};
}

static void describe(struct access *a, struct tp_entry *entry)
{
	const struct tp_record *record = &entry->hit.record;
	const u64 *value = &record->word[TP_PLAIN_VALUE];

	entry->key[0] = tp_table_key(&a->ctx, a->table, record, 0);
	entry->key[1] = a->table->sides == 2
				? tp_table_key(&a->ctx, a->table, record, 1)
				: (struct tp_flow){ .src = { { value[0], value[1] } } };
	entry->state = tp_control_state(record->control);
	entry->expiry = tp_control_expiry(record->control);
}

u32 tp_control_seconds(u64 ns)
{
	return tp_seconds(ns);
}

u64 tp_control_hash(const struct tp_seed *seed, const struct tp_flow *flow)
{
	return tp_hash_flow(seed, flow);
}

bool tp_control_get(const struct tp_table_handle *handle, const struct tp_flow *key, u32 now,
		    struct tp_entry *entry)
{
	struct access a = open_table(handle);
	struct tp_place place;

	tp_table_place(&a.ctx, a.table, key, &place);
	if (!tp_table_get(&a.ctx, a.table, key, &place, now, &entry->hit))
		return false;
	describe(&a, entry);
	return true;
}

bool tp_control_next(const struct tp_table_handle *handle, u32 index, u32 now,
		     struct tp_entry *entry)
{
	struct access a = open_table(handle);
	u32 used = tp_load(&a.table->head(&a.ctx, 0)->fresh);
	struct tp_record *record;

	for (; index < used && (record = a.table->record(&a.ctx, index)); index++) {
		if (tp_record_copy(record, &entry->hit.record) &&
		    tp_control_expiry(entry->hit.record.control) > now) {
			entry->hit.index = index;
			describe(&a, entry);
			return true;
		}
	}
	return false;
}

/* False for an IPv6 address that is not among the table's aliases. */
static bool set_source(struct access *a, struct tp_record *draft, const struct tp_flow *reverse)
{
	const struct tp_table_head *head = a->table->head(&a->ctx, 0);

	if (reverse->family == 4) {
		session_set_source(draft, reverse->dst.word[0]);
		return true;
	}
	for (u32 i = 0; i < TP_TABLE_ALIASES; i++) {
		if (tp_addr_equal(&head->aliases[i], &reverse->dst)) {
			session_set_source(draft, i);
			return true;
		}
	}
	return false;
}

enum tp_insert_result tp_control_insert(const struct tp_table_handle *handle,
					const struct tp_flow *key, const struct tp_flow *second,
					u32 state, u32 expiry, u32 now)
{
	struct access a = open_table(handle);
	struct tp_insert work = { .now = now };

	if (!handle->holds_sessions)
		return tp_control_add(handle, key, second->src.word, 2, state, expiry, now);
	session_draft(&work.draft, key, second, state, expiry);
	if (!tp_addr_equal(&second->dst, &key->src) && !set_source(&a, &work.draft, second))
		return TP_FULL;
	return tp_table_insert(&a.ctx, a.table, &work);
}

enum tp_insert_result tp_control_add(const struct tp_table_handle *handle,
				     const struct tp_flow *key, const u64 *value, u32 words,
				     u32 state, u32 expiry, u32 now)
{
	struct access a = open_table(handle);
	struct tp_insert work = { .draft.control = tp_control(0, state, expiry), .now = now };

	tp_plain_set_key(&work.draft, key);
	return tp_table_insert_with(&a.ctx, &plain, &work, value, words);
}

enum tp_insert_result tp_control_copy(const struct tp_table_handle *handle,
				      const struct tp_entry *entry, u32 now)
{
	struct access a = open_table(handle);
	struct tp_insert work = { .draft = entry->hit.record, .now = now };

	work.draft.control -= tp_control_generation(work.draft.control);
	return tp_table_insert(&a.ctx, a.table, &work);
}

/* Brings a copy's control word up to date. False if the record has begun another life. */
static bool refresh(struct access *a, struct tp_hit *hit)
{
	struct tp_record *record = a->table->record(&a->ctx, hit->index);
	u64 old = hit->record.control;

	if (!record)
		return false;
	hit->record.control = tp_load(&record->control);
	return tp_control_same(old, hit->record.control);
}

bool tp_control_remove(const struct tp_table_handle *handle, const struct tp_entry *entry)
{
	struct access a = open_table(handle);
	struct tp_hit hit = entry->hit;

	while (refresh(&a, &hit))
		if (tp_table_remove(&a.ctx, a.table, &hit))
			return true;
	return false;
}

bool tp_control_set_state(const struct tp_table_handle *handle, const struct tp_entry *entry,
			  u32 state)
{
	struct access a = open_table(handle);
	struct tp_hit hit = entry->hit;

	while (refresh(&a, &hit))
		if (tp_table_touch(&a.ctx, a.table, &hit, state,
				   tp_control_expiry(hit.record.control)))
			return true;
	return false;
}

bool tp_control_release_key(const struct tp_table_handle *handle, const struct tp_entry *entry)
{
	struct access a = open_table(handle);

	return tp_table_unlink_side(&a.ctx, a.table, &entry->hit.record, entry->hit.index, 0);
}

static bool held_by(struct tp_record *record, u32 owner)
{
	u64 control = tp_load(&record->control);

	return control & TP_BUSY && (u32)control == owner;
}

u32 tp_control_repair(const struct tp_table_handle *handle, u32 owner)
{
	struct access a = open_table(handle);
	u32 tag_mask = a.table->head(&a.ctx, 0)->tag_mask, repaired = 0;
	struct tp_record *record;
	struct tp_bucket *bucket;

	/* A half-written record does not tell its keys, so look for what points at it. */
	for (u32 i = 0; (bucket = a.table->bucket(&a.ctx, i)); i++) {
		for (u32 at = 0; at < TP_BUCKET_SLOTS; at++) {
			u32 slot = tp_load(&bucket->slot[at]);

			record = slot ? a.table->record(&a.ctx, (slot & ~tag_mask) >> 1) : NULL;
			if (record && held_by(record, owner))
				tp_cas(&bucket->slot[at], slot, 0);
		}
		if (tp_load(&bucket->lock) == owner) {
			tp_store_release(&bucket->lock, 0);
			repaired++;
		}
	}
	for (u32 i = 0; (record = a.table->record(&a.ctx, i)); i++) {
		if (held_by(record, owner)) {
			tp_record_release(record, 0);
			repaired++;
		}
	}
	return repaired;
}
