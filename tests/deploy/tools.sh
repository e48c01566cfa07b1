# shellcheck shell=bash
# The programs that scripts/test-deploy and scripts/e2e-kubernetes need. Source scripts/lib.sh first.

need_helm() {
    have helm || [[ -x $TOOLS/helm/bin/helm ]] || have micromamba || have conda || have brew ||
        die "install Helm, which Debian does not package, or one of micromamba, conda and brew to do it"
    need helm helm kubernetes-helm helm helm
}

# conda-forge's Prometheus has no promtool, and installing Debian's would start a service.
need_prometheus() {
    local prefix=$TOOLS/prometheus package
    PATH=$PATH:$prefix/usr/bin
    have_all prometheus promtool && return
    if have apt-get; then
        say "unpacking Debian's Prometheus into $prefix"
        mkdir -p "$prefix"
        as_root apt-get update -qq
        # promtool became a package of its own after Debian 12.
        (cd "$prefix" && apt-get download -qq '?or(?exact-name(prometheus),?exact-name(promtool))')
        for package in "$prefix"/*.deb; do dpkg-deb --extract "$package" "$prefix"; done
        rm "$prefix"/*.deb
    elif have brew; then
        brew install prometheus
    else
        die "install prometheus and promtool"
    fi
}
