/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What xdp.h and tc.h share. TP_CONTEXT is the type that the kernel gives their programs. */
#pragma once

#include <linux/bpf.h>

#include "../engine.h"

#define TP_SECTION(name) __attribute__((section(name), used))

/* The verifier permits unaligned access, and clang would load a packed struct byte by byte. */
#define TP_WIRE

#define TP_PREFETCHES false

/* XDP_PASS keeps the packet's note that its checksum is still to be done. */
#define TP_PASS_KEEPS_OFFLOAD true

/* Adding more than this to a packet pointer makes the verifier give up on its range. */
#define TP_MAX_OFFSET 0x3fff

#define TP_HELPER(name, result, ...)                                             \
	__attribute__((unused)) static result (*const bpf_##name)(__VA_ARGS__) = \
		(void *)BPF_FUNC_##name

TP_HELPER(map_lookup_elem, void *, void *map, const void *key);
TP_HELPER(get_smp_processor_id, u32, void);
TP_HELPER(jiffies64, u64, void); /* the verifier makes this a load */
TP_HELPER(ktime_get_coarse_ns, u64, void);
TP_HELPER(redirect, long, u32 ifindex, u64 flags);
TP_HELPER(redirect_map, long, void *map, u64 key, u64 flags);

/* Hides what the compiler knows of a value, so that a check of it stays where it was written. */
#define tp_opaque(value) asm volatile("" : "+r"(value))
#define tp_barrier() asm volatile("" ::: "memory")

struct tp_ctx {
	TP_CONTEXT *md;
	struct tp_cpu_slot *cpu_slot;
	struct tp_packet *packet;
};

/* The loader puts maps of its own in the place of all that are declared like this. */
#define TP_MAP(name, kind, size)         \
	struct {                         \
		int (*type)[kind];       \
		int (*key_size)[4];      \
		int (*value_size)[size]; \
		int (*max_entries)[1];   \
	} name TP_SECTION(".maps")

/*
 * With a constant map and key, the kernel makes a tail call a direct jump. The comment differs
 * between the uses, which keeps the compiler from merging them into one that has neither.
 */
#define TP_JUMP(md, map)                                                \
	asm volatile("r1 = %0; r2 = %1; r3 = 0; call %2 /* " #map " */" \
		     :                                                  \
		     : "r"(md), "r"(&map), "i"(BPF_FUNC_tail_call)      \
		     : "r0", "r1", "r2", "r3", "r4", "r5", "memory")

/*
 * The kernel puts a lookup in line, where it loads the key through this pointer. A CPU that sees the
 * store go through the same register passes the key on at once, which halves the lookup's time.
 */
#define TP_ARRAY(name, element)                                     \
	TP_MAP(name, BPF_MAP_TYPE_ARRAY, sizeof(element));          \
	tp_inline element *name##_at(struct tp_ctx *ctx, u32 index) \
	{                                                           \
		u32 key, *at = &key;                                \
		tp_opaque(at);                                      \
		*at = index;                                        \
		return bpf_map_lookup_elem(&name, at);              \
	}                                                           \
	_Static_assert(sizeof(element) % 8 == 0,                    \
		       "pad the element to a multiple of 8 bytes, with `u8 unused[N];`")

/* The empty asm keeps the compiler from taking the settings for the zeroes that it sees. */
#define TP_SETTINGS(type)                                                    \
	const volatile type tp_settings_data TP_SECTION(".rodata.settings"); \
	tp_inline const type *tp_settings(struct tp_ctx *ctx)                \
	{                                                                    \
		const type *settings = (const type *)&tp_settings_data;      \
		asm("" : "+r"(settings));                                    \
		return settings;                                             \
	}                                                                    \
	_Static_assert(sizeof(type) % 8 == 0,                                \
		       "pad the settings to a multiple of 8 bytes, with `u8 unused[N];`")

/* Weak, so that the compiler assumes no more of the result than the verifier does. */
#define TP_COLD(name, body)                                                           \
	__attribute__((noinline, weak)) int tp_cold_##name(TP_CONTEXT *md, u64 value) \
	{                                                                             \
		struct tp_ctx ctx;                                                    \
		return tp_enter(&ctx, md) ? (int)body(&ctx, value) : -1;              \
	}                                                                             \
	tp_inline int name(struct tp_ctx *ctx, u64 value)                             \
	{                                                                             \
		return tp_cold_##name(ctx->md, value);                                \
	}                                                                             \
	_Static_assert(1, "")

const volatile struct tp_stage tp_stage_data TP_SECTION(".rodata.stage");

TP_ARRAY(tp_cpu_slots, struct tp_cpu_slot);

tp_inline bool tp_enter(struct tp_ctx *ctx, TP_CONTEXT *md)
{
	ctx->md = md;
	ctx->cpu_slot = tp_cpu_slots_at(ctx, bpf_get_smp_processor_id());
	ctx->packet = &ctx->cpu_slot->packet;
	return tp_likely(ctx->cpu_slot);
}

tp_inline const volatile struct tp_stage *tp_stage(struct tp_ctx *ctx)
{
	return &tp_stage_data;
}

tp_inline u32 tp_owner(struct tp_ctx *ctx)
{
	return TP_OWNER_KERNEL;
}

/* In C these are 32-bit loads, which clang may widen with shifts that no pointer survives. */
tp_inline u8 *tp_frame_start(struct tp_ctx *ctx)
{
	u8 *start;

	asm volatile("%0 = *(u32 *)(%1 + %2)"
		     : "=r"(start)
		     : "r"(ctx->md), "i"(offsetof(TP_CONTEXT, data)));
	return start;
}

tp_inline u8 *tp_frame_end(struct tp_ctx *ctx)
{
	u8 *end;

	asm volatile("%0 = *(u32 *)(%1 + %2)"
		     : "=r"(end)
		     : "r"(ctx->md), "i"(offsetof(TP_CONTEXT, data_end)));
	return end;
}

tp_inline void *tp_data(struct tp_ctx *ctx, u64 offset, u64 size)
{
	u8 *at;

	if (!__builtin_constant_p(offset)) {
		tp_opaque(offset);
		if (tp_unlikely(offset > TP_MAX_OFFSET))
			return NULL;
	}
	at = tp_frame_start(ctx) + offset;
	tp_opaque(at);
	if (tp_unlikely(at + size > tp_frame_end(ctx)))
		return NULL;
	__builtin_assume(at);
	return at;
}

tp_inline u32 tp_length(struct tp_ctx *ctx)
{
	u64 length = tp_frame_end(ctx) - tp_frame_start(ctx);

	tp_opaque(length);
	return length;
}

/* The helper costs as much as a lookup, so each CPU calls it once a timer tick. */
tp_inline u64 tp_now_ns(struct tp_ctx *ctx)
{
	struct tp_cpu_slot *cpu_slot = ctx->cpu_slot;
	u64 jiffy, now;

	if (tp_stage(ctx)->flags & TP_STAGE_REPLAY)
		return ctx->packet->now_ns;
	jiffy = bpf_jiffies64();
	if (tp_unlikely(jiffy != cpu_slot->jiffy)) {
		cpu_slot->jiffy = jiffy - 1;
		now = bpf_ktime_get_coarse_ns();
		/* A tick moves the clock just after the jiffies. Until it has, ask again. */
		cpu_slot->jiffy += (cpu_slot->now_ns - now) >> 63;
		cpu_slot->now_ns = now;
	}
	tp_barrier();
	return cpu_slot->now_ns;
}

tp_inline void tp_set_tx_queue(struct tp_ctx *ctx, u16 queue)
{
}

tp_inline void tp_prefetch(const void *address)
{
}

/* For a line that this packet will soon need. BPF has no prefetch, but loads overlap. */
tp_inline void tp_fetch_early(const void *address)
{
	if (address)
		(void)*(const volatile u8 *)address;
}

/* A native XDP frame can leave only by a driver that takes such frames. */
tp_inline bool tp_can_send(struct tp_ctx *ctx, bool from_generic, bool takes_xdp_frames)
{
	return from_generic || takes_xdp_frames;
}

#define tp_load(p) (*(const volatile typeof(*(p)) *)(p))
#define tp_store(p, value) (*(volatile typeof(*(p)) *)(p) = (value))
#define tp_add(p, value) ((void)__sync_fetch_and_add(p, value))
#define tp_fetch_add(p, value) __sync_fetch_and_add(p, value)
#define tp_cas(p, old, new) __sync_val_compare_and_swap(p, old, new)
#define tp_store_release(p, value) ((void)__sync_lock_test_and_set(p, value))

#ifdef TP_HOST_X86
/* x86 never reorders loads, so only the compiler needs telling. */
#define tp_load_ordered(p)                         \
	({                                         \
		tp_barrier();                      \
		typeof(*(p)) loaded_ = tp_load(p); \
		tp_barrier();                      \
		loaded_;                           \
	})
#else
/* Before Linux 6.15, the only ordered load in BPF is an atomic whose result is used. */
#define tp_load_ordered(p)                                        \
	({                                                        \
		typeof(*(p)) loaded_ = __sync_fetch_and_or(p, 0); \
		tp_opaque(loaded_);                               \
		loaded_;                                          \
	})
#endif
