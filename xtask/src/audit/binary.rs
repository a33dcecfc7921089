//! What a program or library is built for and links to.

use anyhow::{Context, Result, bail, ensure};
use object::read::elf::{Dyn, ElfFile64};
use object::read::macho::MachOFile64;
use object::read::pe::PeFile64;
use object::{File, LittleEndian, Object};

use crate::dist::target::{GLIBC, Target};

/// How the names of the GPU vendors' libraries start, after any `lib`.
const VENDOR_LIBRARIES: &[&str] = &[
    "cuda", "cublas", "cusparse", "cudnn", "nccl", "nv", // NVIDIA
    "amd", "hip", "hsa", "roc", // AMD
    "ze_", "sycl", "ur_", "opencl", "mkl", // Intel
];

/// The libraries that every Linux with glibc has.
const LINUX_LIBRARIES: &[&str] =
    &["ld-linux", "libc.", "libdl.", "libgcc_s.", "libm.", "libpthread.", "librt.", "libutil."];

/// Text that only that part of the product puts in a binary.
pub type Mark = (&'static str, &'static str);

pub const BACKENDS: [Mark; 3] = [
    ("the cuda backend", ".target sm_"),
    ("the rocm backend", "hiprtcCompileProgram"),
    ("the xpu backend", "zeModuleCreate"),
];
pub const DOWNLOADS: Mark = ("downloads", "rustls");

/// Whether `contents` start as an ELF, PE or 64-bit Mach-O file does.
pub fn is_binary(contents: &[u8]) -> bool {
    [&b"\x7fELF"[..], b"MZ", b"\xcf\xfa\xed\xfe"].iter().any(|magic| contents.starts_with(magic))
}

/// Checks the architecture and the links, and says what they are.
pub fn check(contents: &[u8], target: Target) -> Result<String> {
    let file = File::parse(contents).context("its binary cannot be read")?;
    let (found, wanted) = (file.architecture(), target.architecture);
    ensure!(found == wanted, "its binary is for {found:?}, not {wanted:?}");
    let libraries = match (&file, target.os) {
        (File::Elf64(elf), "linux") => elf_libraries(elf)?,
        (File::Pe64(pe), "windows") => pe_libraries(pe)?,
        (File::MachO64(mach), "macos") => mach_libraries(mach)?,
        _ => {
            bail!("its binary is in the format {:?}, which is not for {}", file.format(), target.os)
        }
    };
    for library in &libraries {
        ensure!(!is_vendors(library), "it links to the vendor library {library}");
        ensure!(is_systems(library, target), "it links to {library}, which the system may lack");
    }
    let mut summary = format!("links only to {}", libraries.join(", "));
    if let File::Elf64(elf) = &file {
        let needed = newest_glibc(elf)?;
        let name = needed.iter().map(u32::to_string).collect::<Vec<_>>().join(".");
        let [major, minor] = GLIBC;
        ensure!(needed[..] <= GLIBC[..], "it needs glibc {name}, and the floor is {major}.{minor}");
        summary += &format!("; needs glibc {name}");
    }
    Ok(summary)
}

pub fn require(contents: &[u8], (part, text): Mark) -> Result<()> {
    let found = contents.windows(text.len()).any(|window| window == text.as_bytes());
    ensure!(found, "it was built without {part}");
    Ok(())
}

fn is_vendors(library: &str) -> bool {
    let name = library.rsplit(['/', '\\']).next().unwrap_or(library).to_lowercase();
    let name = name.strip_prefix("lib").unwrap_or(&name);
    VENDOR_LIBRARIES.iter().any(|start| name.starts_with(start))
}

fn is_systems(library: &str, target: Target) -> bool {
    let starts = match target.os {
        "linux" => LINUX_LIBRARIES,
        "macos" => &["/usr/lib/", "/System/"],
        // Nothing in a name says that it belongs to Windows.
        _ => return true,
    };
    starts.iter().any(|start| library.starts_with(start))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn elf_libraries(elf: &ElfFile64<'_>) -> Result<Vec<String>> {
    let (endian, sections) = (elf.endian(), elf.elf_section_table());
    let (entries, strings) =
        sections.dynamic(endian, elf.data())?.context("its binary has no dynamic section")?;
    let strings = sections.strings(endian, elf.data(), strings)?;
    let needed = entries.iter().filter(|entry| entry.tag32(endian) == Some(object::elf::DT_NEEDED));
    needed.map(|entry| Ok(text(entry.string(endian, strings)?))).collect()
}

fn newest_glibc(elf: &ElfFile64<'_>) -> Result<Vec<u32>> {
    let (endian, sections) = (elf.endian(), elf.elf_section_table());
    let (mut libraries, strings) =
        sections.gnu_verneed(endian, elf.data())?.context("its binary names no glibc version")?;
    let strings = sections.strings(endian, elf.data(), strings)?;
    let mut newest = Vec::new();
    while let Some((_, mut versions)) = libraries.next()? {
        while let Some(version) = versions.next()? {
            let name = text(version.name(endian, strings)?);
            if let Some(number) = name.strip_prefix("GLIBC_") {
                // Those that are not numbers, such as GLIBC_ABI_DT_RELR, are recent or private.
                let parts: Result<Vec<u32>, _> = number.split('.').map(str::parse).collect();
                newest = newest.max(parts.ok().with_context(|| format!("it needs {name}"))?);
            }
        }
    }
    Ok(newest)
}

fn pe_libraries(pe: &PeFile64<'_>) -> Result<Vec<String>> {
    let mut names = Vec::new();
    if let Some(table) = pe.import_table()? {
        let mut libraries = table.descriptors()?;
        while let Some(library) = libraries.next()? {
            names.push(text(table.name(library.name.get(LittleEndian))?));
        }
    }
    let sections = pe.section_table();
    if let Some(table) = pe.data_directories().delay_load_import_table(pe.data(), &sections)? {
        let mut libraries = table.descriptors()?;
        while let Some(library) = libraries.next()? {
            names.push(text(table.name(library.dll_name_rva.get(LittleEndian))?));
        }
    }
    Ok(names)
}

fn mach_libraries(mach: &MachOFile64<'_>) -> Result<Vec<String>> {
    let (mut names, mut commands) = (Vec::new(), mach.macho_load_commands()?);
    while let Some(command) = commands.next()? {
        if let Some(library) = command.dylib()? {
            names.push(text(command.string(mach.endian(), library.dylib.name)?));
        }
    }
    Ok(names)
}
