#!/usr/bin/env bash
# Prints the folder that holds Debian's kernel and an initrd for it, made on first use.
# The packages are only unpacked, so this machine's own boot set-up stays as it is.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2; exit }')
[ -n "$package" ] || { echo "this takes Debian on amd64, after apt-get update" >&2; exit 1; }
folder=${XDG_CACHE_HOME:-$HOME/.cache}/spilltop-tests/$package-$(cat "$0" "$here/init" | cksum | cut -d' ' -f1)

if [ ! -e "$folder/initrd" ]; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    apt-get -qq -o APT::Sandbox::User=root download "$package" busybox-static >&2
    for deb in *.deb; do
        dpkg-deb --fsys-tarfile "$deb" | tar -x --wildcards --no-wildcards-match-slash \
            --exclude='*/drivers/[!bv]*/*' --exclude='*/sound'
    done
    modules=$(echo {.,usr}/lib/modules/* | tr ' ' '\n' | grep -v '\*')
    mkdir -p "$folder" initrd/{bin,dev,proc,host} "initrd/lib/modules/${modules##*/}"
    find "$modules" -regextype egrep -regex '.*/(virtio[a-z_]*|9p[a-z_]*|netfs|fscache)\.ko.*' \
        -exec cp -t "initrd/lib/modules/${modules##*/}" {} +
    find . -path '*bin/busybox' -not -path './initrd/*' -exec cp {} initrd/bin \;
    cp "$here/init" initrd
    cp boot/vmlinuz-* "$folder/vmlinuz"
    (cd initrd && find . | bin/busybox cpio -o -H newc 2>/dev/null) >initrd.cpio
    mv initrd.cpio "$folder/initrd"
fi
echo "$folder"
