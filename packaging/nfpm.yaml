# scripts/package runs nfpm on this, beside a tree that `install` has filled.
name: bobbin
version: ${VERSION}
arch: ${ARCH}
section: admin
maintainer: The Bobbin authors
homepage: https://github.com/bobbin-run/bobbin
license: Apache-2.0
description: |-
  batch tasks in containers, on nodes that cache their inputs
  Bobbin runs batch tasks in containerd containers on a set of Linux hosts.
  Files and archives are fetched and unpacked once per host, verified, and
  mounted read-only.

contents:
  # Not the whole tree, or the package would claim directories that are the system's.
  - {src: ../libexec/bobbin/bobbin, dst: /usr/bin/bobbin, type: symlink}
  - {src: root/usr/libexec/bobbin, dst: /usr/libexec/bobbin, type: tree}
  - {src: root/usr/share/doc/bobbin, dst: /usr/share/doc/bobbin, type: tree}
  - {src: root/usr/share/doc/bobbin/NOTICES, dst: /usr/share/doc/bobbin/copyright, packager: deb}
  - {src: root/usr/share/doc/bobbin/NOTICES, dst: /usr/share/licenses/bobbin/NOTICES, type: license, packager: rpm}
  - {src: root/usr/lib/systemd/system/*.service, dst: /usr/lib/systemd/system/}
  - {src: root/usr/lib/sysusers.d/bobbin.conf, dst: /usr/lib/sysusers.d/bobbin.conf}
  - {src: root/usr/share/bash-completion/completions/bobbin, dst: /usr/share/bash-completion/completions/bobbin}
  - {src: root/usr/share/fish/vendor_completions.d/bobbin.fish, dst: /usr/share/fish/vendor_completions.d/bobbin.fish}
  - {src: root/usr/share/zsh/site-functions/_bobbin, dst: /usr/share/zsh/vendor-completions/_bobbin, packager: deb}
  - {src: root/usr/share/zsh/site-functions/_bobbin, dst: /usr/share/zsh/site-functions/_bobbin, packager: rpm}
  - {dst: /etc/bobbin, type: dir}
  - {src: root/etc/bobbin/*.yaml, dst: /etc/bobbin/, type: config|noreplace}

scripts:
  postinstall: after-install
  preremove: before-remove
  postremove: after-remove

# Docker's containerd.io provides containerd and runc, but with no version. runc comes with each of these.
overrides:
  deb:
    depends: ["containerd (>= 1.6) | containerd.io (>= 1.6)", e2fsprogs]
    recommends: [ca-certificates, git]
    suggests: [containernetworking-plugins, nftables]
  rpm:
    depends: ["(containerd >= 1.6 or containerd.io >= 1.6)", e2fsprogs, /bin/sh]
    recommends: [ca-certificates, git-core]
    suggests: [containernetworking-plugins, nftables]
rpm:
  buildhost: localhost
