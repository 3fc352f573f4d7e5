// Package bootid names the running kernel, which all the containers of a machine share.
package bootid

import (
	"os"
	"strings"
)

// Read returns an id that changes at each boot. It is empty where the system does not tell.
func Read() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
}
