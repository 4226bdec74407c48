package unpack

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"math"
	"strings"
	"time"
)

// The records of a zip, as in PKWARE's APPNOTE, section 4.3. They are read here, one at a time,
// because archive/zip holds every member in memory before it shows the first.
const (
	zipLocalMagic, zipLocalSize         = "PK\x03\x04", 30
	zipCentralMagic, zipCentralSize     = "PK\x01\x02", 46
	zipEndMagic, zipEndSize             = "PK\x05\x06", 22
	zip64EndMagic, zip64EndSize         = "PK\x06\x06", 56
	zip64LocatorMagic, zip64LocatorSize = "PK\x06\x07", 20
)

var (
	le16, le32, le64 = binary.LittleEndian.Uint16, binary.LittleEndian.Uint32, binary.LittleEndian.Uint64

	errNoZipDirectory = errors.New("no directory")
	errZipDirectory   = errors.New("its directory is not valid")
)

// zipDirectory reads the central directory.
type zipDirectory struct {
	records *bufio.Reader
	// prefix is the length of what was put before the zip without its offsets being changed.
	prefix      int64
	count, seen uint64
	// unclaimed is how much data there is for the members to come. Bombs have members that overlap.
	unclaimed int64
}

// zipMember is a record of the central directory.
type zipMember struct {
	entry
	offset, packedSize int64
	crc                uint32
	method             uint16
	encrypted          bool
}

func openZipDirectory(zip io.ReaderAt, size int64) (*zipDirectory, error) {
	tail := make([]byte, min(size, zip64EndSize+zip64LocatorSize+zipEndSize+math.MaxUint16))
	tailAt := size - int64(len(tail))
	if _, err := zip.ReadAt(tail, tailAt); err != nil {
		return nil, err
	}
	at := findZipEnd(tail)
	if at < 0 {
		return nil, errNoZipDirectory
	}
	end := tail[at:]
	followed := !allZero(end[zipEndSize+int(le16(end[20:])):])
	disk, count, length, offset := uint32(le16(end[4:])), uint64(le16(end[10:])), uint64(le32(end[12:])), uint64(le32(end[16:]))
	if at64 := at - zip64LocatorSize - zip64EndSize; at64 >= 0 &&
		hasPrefix(tail[at64:], zip64EndMagic) && hasPrefix(tail[at64+zip64EndSize:], zip64LocatorMagic) {
		at, end = at64, tail[at64:]
		disk, count, length, offset = le32(end[16:]), le64(end[32:]), le64(end[40:]), le64(end[48:])
	}
	if disk != 0 {
		return nil, badSource("the zip is one part of several: pack it as a single file")
	}
	before := uint64(tailAt) + uint64(at)
	if length > before || offset > before-length {
		return nil, errZipDirectory
	}
	start, first := int64(before-length), make([]byte, len(zipLocalMagic))
	if _, err := zip.ReadAt(first, 0); err != nil {
		return nil, err
	}
	// A zip that is cut off may end in a whole one that it stores, as a jar of jars does. That one
	// seems to have a prefix.
	if start > int64(offset) && (followed || string(first) == zipLocalMagic) {
		return nil, errNoZipDirectory
	}
	records := bufio.NewReader(io.NewSectionReader(zip, start, int64(length)))
	return &zipDirectory{records: records, prefix: start - int64(offset), count: count, unclaimed: start}, nil
}

// findZipEnd finds the last end record that has room for its comment.
func findZipEnd(tail []byte) int {
	at := len(tail)
	for at >= 0 {
		at = bytes.LastIndex(tail[:at], []byte(zipEndMagic))
		if at >= 0 && at+zipEndSize <= len(tail) && at+zipEndSize+int(le16(tail[at+20:])) <= len(tail) {
			break
		}
	}
	return at
}

func (d *zipDirectory) next() (*zipMember, error) {
	var fixed [zipCentralSize]byte
	// Old programs let a count of more than 65,535 wrap around.
	if _, err := io.ReadFull(d.records, fixed[:]); isEOF(err) && uint16(d.seen) == uint16(d.count) {
		return nil, io.EOF
	} else if err != nil || !hasPrefix(fixed[:], zipCentralMagic) {
		return nil, errZipDirectory
	}
	d.seen++
	nameSize, extraSize, commentSize := int(le16(fixed[28:])), int(le16(fixed[30:])), int(le16(fixed[32:]))
	rest := make([]byte, nameSize+extraSize+commentSize)
	if _, err := io.ReadFull(d.records, rest); err != nil {
		return nil, errZipDirectory
	}
	m := &zipMember{
		entry:     entry{name: string(rest[:nameSize]), size: int64(le32(fixed[24:])), modified: dosTime(le32(fixed[12:]))},
		encrypted: le16(fixed[8:])&1 != 0, method: le16(fixed[10:]), crc: le32(fixed[16:]),
		packedSize: int64(le32(fixed[20:])), offset: int64(le32(fixed[42:])),
	}
	m.readExtras(rest[nameSize : nameSize+extraSize])
	m.readAttributes(fixed[5], le32(fixed[38:]))
	if m.offset += d.prefix; m.size < 0 || m.packedSize < 0 || m.offset < 0 {
		return nil, errZipDirectory
	}
	if d.unclaimed -= m.packedSize; d.unclaimed < 0 {
		return nil, errors.New("its members overlap")
	}
	return m, nil
}

// dosTime is in the local zone, as unzip has it.
func dosTime(packed uint32) time.Time {
	t := int(packed >> 16)
	clock := int(packed & 0xffff)
	return time.Date(1980+t>>9, time.Month(max(t>>5&15, 1)), max(t&31, 1), clock>>11, clock>>5&63, clock&31*2, 0, time.Local)
}

func (m *zipMember) readExtras(extras []byte) {
	const zip64, unixTimes, oldUnixTimes, unicodeName = 0x0001, 0x5455, 0x5855, 0x7075
	for len(extras) >= 4 && len(extras) >= 4+int(le16(extras[2:])) {
		id, data := le16(extras), extras[4:4+int(le16(extras[2:]))]
		extras = extras[4+len(data):]
		switch {
		case id == zip64:
			for _, field := range []*int64{&m.size, &m.packedSize, &m.offset} {
				if *field == math.MaxUint32 && len(data) >= 8 {
					*field, data = int64(le64(data)), data[8:]
				}
			}
		case id == unixTimes && len(data) >= 5 && data[0]&1 != 0:
			m.modified = time.Unix(int64(le32(data[1:])), 0)
		case id == oldUnixTimes && len(data) >= 8:
			m.modified = time.Unix(int64(le32(data[4:])), 0)
		case id == unicodeName && len(data) > 5 && le32(data[1:]) == crc32.ChecksumIEEE([]byte(m.name)):
			m.name = string(data[5:])
		}
	}
}

func (m *zipMember) readAttributes(system byte, attributes uint32) {
	const unix, macOS = 3, 19
	const typeBits, typeDirectory, typeSymlink = 0o170000, 0o040000, 0o120000
	mode := attributes >> 16
	if system != unix && system != macOS {
		m.name, mode = strings.ReplaceAll(m.name, `\`, "/"), 0
	}
	switch {
	case strings.HasSuffix(m.name, "/"), mode&typeBits == typeDirectory && m.size == 0:
		m.kind = kindDirectory
	case mode&typeBits == typeSymlink:
		m.kind = kindSymlink
	default:
		m.kind = kindOfFile(mode&0o111 != 0)
	}
}

// locate finds the member's data, which follows a second header of varying length.
func (m *zipMember) locate(zip io.ReaderAt) (io.Reader, error) {
	var header [zipLocalSize]byte
	if _, err := zip.ReadAt(header[:], m.offset); err != nil || !hasPrefix(header[:], zipLocalMagic) {
		return nil, errors.New("it is not where the directory says")
	}
	start := m.offset + zipLocalSize + int64(le16(header[26:])) + int64(le16(header[28:]))
	return io.NewSectionReader(zip, start, m.packedSize), nil
}
