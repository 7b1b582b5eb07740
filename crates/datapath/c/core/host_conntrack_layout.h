/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The open TCP connections in netfilter's conntrack that now take the fast path. */
#pragma once

#include <twinpath/address_filter_layout.h>

struct host_conntrack {
	u64 has_any;
	struct tp_address_filter pairs; /* of each connection, the XOR of its two addresses */
};
