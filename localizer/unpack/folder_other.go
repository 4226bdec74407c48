//go:build !linux

package unpack

import "os"

func openNative(path string) (folder, error) { return openPortable(path) }

func widenPipe(*os.File) {}
