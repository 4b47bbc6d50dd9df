/* SPDX-License-Identifier: MIT OR Apache-2.0 */

/* The weft provider's own names. See fi_weft(7). */

#ifndef FI_EXT_WEFT_H
#define FI_EXT_WEFT_H

/* In fi_ep_attr.protocol. Bit 31 marks a provider's own, so it does not fit an int. */
#define FI_PROTO_WEFT (0x80000000u | 0x3ef)

/*
 * For fi_set_val and fi_get_val on a domain, an int: how its endpoints leave
 * their peers when they close.
 * The name is bit 31, which marks a provider's own, then 0x3ef << 16, then 1.
 */
#define FI_WEFT_VAL_DISCONNECT (-0x7fffffff - 1 + (0x3ef << 16) + 1)

#define FI_WEFT_DISCONNECT_FORCE 0
#define FI_WEFT_DISCONNECT_NOTIFY 1

#endif
