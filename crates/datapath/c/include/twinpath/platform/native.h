/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The user engine's side of the function interface. function.h describes each call. */
#pragma once

#include "batch.h"

#define TP_WIRE __attribute__((packed))

#define TP_PREFETCHES true

/* Re-injection hands Linux nothing but bytes. */
#define TP_PASS_KEEPS_OFFLOAD false

#define tp_opaque(value) ((void)(value))
#define tp_barrier() ((void)0)

struct tp_ctx {
	const struct tp_instance *instance;
	struct tp_batch *batch;
	struct tp_frame *frame;
	struct tp_cpu_slot *cpu_slot;
	struct tp_packet *packet;
	u32 owner;
	/* Copies of the frame's. No store to the packet can change these, so a bound is checked once. */
	u32 length;
	u8 *start;
};

/* Tentative definitions: those that the function does not fill stay zero. */
#define TP_ARRAY_SLOTS(f)                                                                       \
	f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), \
		f(14), f(15), f(16), f(17), f(18), f(19), f(20), f(21), f(22), f(23), f(24),    \
		f(25), f(26), f(27), f(28), f(29), f(30), f(31)
#define TP_ARRAY_INFO(slot) tp_array_info_##slot
__attribute__((unused)) static const struct tp_array_info TP_ARRAY_SLOTS(TP_ARRAY_INFO);
__attribute__((unused)) static const u32 tp_settings_size;

#define TP_ARRAY_IN(slot, name, element)                                                      \
	static const struct tp_array_info TP_ARRAY_INFO(slot) = { #name, sizeof(element) };   \
	tp_inline element *name##_at(struct tp_ctx *ctx, u32 index)                           \
	{                                                                                     \
		const struct tp_span *span = &ctx->instance->arrays[slot];                    \
		__builtin_assume(span->base);                                                 \
		return tp_likely(index < span->count) ? (element *)span->base + index : NULL; \
	}                                                                                     \
	_Static_assert(slot < TP_MAX_ARRAYS, "too many arrays")
#define TP_ARRAY_NEXT(slot, name, element) TP_ARRAY_IN(slot, name, element)
#define TP_ARRAY(name, element) TP_ARRAY_NEXT(__COUNTER__, name, element)

#define TP_SETTINGS(type)                                     \
	tp_inline const type *tp_settings(struct tp_ctx *ctx) \
	{                                                     \
		return ctx->instance->settings;               \
	}                                                     \
	static const u32 tp_settings_size = sizeof(type)

tp_inline void tp_copy_bounds(struct tp_ctx *ctx)
{
	ctx->start = ctx->frame->start;
	ctx->length = ctx->frame->end - ctx->frame->start;
}

tp_inline struct tp_ctx tp_context(const struct tp_instance *instance, struct tp_batch *batch,
				   struct tp_frame *frame)
{
	struct tp_ctx ctx = { .instance = instance,
			      .batch = batch,
			      .frame = frame,
			      .cpu_slot = batch->cpu_slot,
			      .packet = &frame->packet,
			      .owner = batch->owner };

	tp_copy_bounds(&ctx);
	return ctx;
}

/* The callee makes its context anew, or the caller would build one on the stack for each packet. */
#define TP_COLD(name, body)                                                                   \
	__attribute__((noinline)) static int name##_apart(const struct tp_instance *instance, \
							  struct tp_batch *batch,             \
							  struct tp_frame *frame, u64 value)  \
	{                                                                                     \
		struct tp_ctx ctx = tp_context(instance, batch, frame);                       \
		return (int)body(&ctx, value);                                                \
	}                                                                                     \
	tp_inline int name(struct tp_ctx *ctx, u64 value)                                     \
	{                                                                                     \
		int result = name##_apart(ctx->instance, ctx->batch, ctx->frame, value);      \
		tp_copy_bounds(ctx);                                                          \
		return result;                                                                \
	}                                                                                     \
	_Static_assert(1, "")

tp_inline const struct tp_stage *tp_stage(struct tp_ctx *ctx)
{
	return &ctx->batch->stage;
}

tp_inline u32 tp_owner(struct tp_ctx *ctx)
{
	return ctx->owner;
}

tp_inline u32 tp_length(struct tp_ctx *ctx)
{
	return ctx->length;
}

tp_inline void *tp_data(struct tp_ctx *ctx, u64 offset, u64 size)
{
	__builtin_assume(ctx->start);
	return tp_likely(offset + size <= tp_length(ctx)) ? ctx->start + offset : NULL;
}

/* Like the kernel, neither of these leaves less than an Ethernet header. */
tp_inline bool tp_move_head(struct tp_ctx *ctx, int delta)
{
	struct tp_frame *frame = ctx->frame;

	if (delta < frame->floor - ctx->start || delta > (int)tp_length(ctx) - 14)
		return false;
	frame->start = ctx->start += delta;
	ctx->length -= delta;
	return true;
}

tp_inline bool tp_trim(struct tp_ctx *ctx, u32 length)
{
	if (length < 14 || length > tp_length(ctx))
		return false;
	ctx->frame->end = ctx->start + length;
	ctx->length = length;
	return true;
}

tp_inline void tp_set_tx_queue(struct tp_ctx *ctx, u16 queue)
{
	ctx->frame->tx_queue = queue + 1;
}

tp_inline u64 tp_now_ns(struct tp_ctx *ctx)
{
	return ctx->packet->now_ns;
}

tp_inline void tp_prefetch(const void *address)
{
	__builtin_prefetch(address);
}

tp_inline void tp_fetch_early(const void *address)
{
	tp_prefetch(address);
}

/* Every port has a socket. */
tp_inline bool tp_can_send(struct tp_ctx *ctx, bool from_generic, bool takes_xdp_frames)
{
	return true;
}

#define tp_load(p) __atomic_load_n(p, __ATOMIC_RELAXED)
#define tp_store(p, value) __atomic_store_n(p, value, __ATOMIC_RELAXED)
#define tp_add(p, value) ((void)__atomic_fetch_add(p, value, __ATOMIC_RELAXED))
#define tp_fetch_add(p, value) __sync_fetch_and_add(p, value)
#define tp_cas(p, old, new) __sync_val_compare_and_swap(p, old, new)
#define tp_store_release(p, value) __atomic_store_n(p, value, __ATOMIC_RELEASE)
#define tp_load_ordered(p) \
	(__atomic_thread_fence(__ATOMIC_ACQUIRE), __atomic_load_n(p, __ATOMIC_ACQUIRE))
