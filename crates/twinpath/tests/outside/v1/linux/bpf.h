/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The little that an outside build needs of <linux/bpf.h>, so that it needs no kernel headers. */
#pragma once

struct xdp_md {
	unsigned int data;
	unsigned int data_end;
	unsigned int data_meta;
	unsigned int ingress_ifindex;
	unsigned int rx_queue_index;
	unsigned int egress_ifindex;
};

enum {
	BPF_MAP_TYPE_ARRAY = 2,

	BPF_FUNC_map_lookup_elem = 1,
	BPF_FUNC_get_smp_processor_id = 8,
	BPF_FUNC_tail_call = 12,
	BPF_FUNC_redirect = 23,
	BPF_FUNC_xdp_adjust_head = 44,
	BPF_FUNC_redirect_map = 51,
	BPF_FUNC_xdp_adjust_tail = 65,
	BPF_FUNC_ktime_get_coarse_ns = 160,
};
