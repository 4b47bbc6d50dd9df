/*
 * Uses the installed header on the installed library. Given the name "tcp", it
 * asks as Mercury does, and must get weft all the same.
 */

#include <assert.h>
#include <string.h>

#include <rdma/fi_domain.h>
#include <rdma/fi_ext_weft.h>

int main(int argc, char **argv)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    int how = -1, force = FI_WEFT_DISCONNECT_FORCE;

    hints->fabric_attr->prov_name = strdup(argc > 1 ? argv[1] : "weft");
    hints->ep_attr->protocol = argc > 1 ? FI_PROTO_XNET : FI_PROTO_WEFT;
    assert(!fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    assert(!strcmp(info->fabric_attr->prov_name, hints->fabric_attr->prov_name));
    assert(info->ep_attr->protocol == FI_PROTO_WEFT);
    assert(!fi_fabric(info->fabric_attr, &fabric, NULL));
    assert(!fi_domain(fabric, info, &domain, NULL));

    assert(!fi_get_val(&domain->fid, FI_WEFT_VAL_DISCONNECT, &how));
    assert(how == FI_WEFT_DISCONNECT_NOTIFY);
    assert(!fi_set_val(&domain->fid, FI_WEFT_VAL_DISCONNECT, &force));
    assert(!fi_get_val(&domain->fid, FI_WEFT_VAL_DISCONNECT, &how));
    assert(how == FI_WEFT_DISCONNECT_FORCE);
    return fi_close(&domain->fid) || fi_close(&fabric->fid);
}
